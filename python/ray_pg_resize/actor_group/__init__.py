"""One actor in each ready bundle. It runs in the user's process."""

from ray_pg_resize.actor_group.actor_group import ActorGroup
from ray_pg_resize.actor_group.roster import Member, Members

__all__ = ["ActorGroup", "Member", "Members"]
