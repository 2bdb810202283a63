from ray_pg_resize.client.connection import NoAnswerError

__all__ = ["NoAnswerError"]
