"""The two applications that serve_apps.yaml deploys with `serve run` or `serve deploy`."""

import ray
from ray import serve


@serve.deployment
class Model:
    def __call__(self, request) -> dict:
        return {"node": ray.get_runtime_context().get_node_id()[:8]}


@serve.deployment
class Tokenizer:
    def __call__(self, request) -> list[str]:
        return request.query_params.get("text", "").split()


model = Model.bind()
tokenizer = Tokenizer.bind()
