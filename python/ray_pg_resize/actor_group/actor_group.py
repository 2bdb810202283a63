from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_pg_resize.actor_group.mapping import Mapping
from ray_pg_resize.actor_group.places import Places
from ray_pg_resize.actor_group.roster import Member, Members, Roster
from ray_pg_resize.actor_group.seat import DoesNotFitError, Seat, first_of, takes_an_actor
from ray_pg_resize.bundle import Bundle, BundleState
from ray_pg_resize.client import arguments, session
from ray_pg_resize.compat import submission
from ray_pg_resize.errors import GroupRemovedError
from ray_pg_resize.group import ResizablePlacementGroup
from ray_pg_resize.submission import context, hooks, routing

logger = logging.getLogger("ray_pg_resize")

# Ray tells nobody of an idle actor's death, so each is asked.
_PING_EVERY_S, _MOST_PINGS_A_SECOND = 0.25, 200
_REFUSED_OPTIONS = {
    "name": "there are many of them",
    "lifetime": "they end with the actor group",
    "scheduling_strategy": "the actor group chooses where they run",
    "placement_group": "the actor group chooses where they run",
}


def _creator(
    group: ResizablePlacementGroup, given: Any, args: Any, kwargs: Any
) -> Callable[[Bundle], Any]:
    plain = inspect.isclass(given)
    if not plain and not submission.is_actor_class(given):
        raise TypeError(f"cls must be a class, or an actor class from ray.remote, not {given!r}.")
    cls, options = hooks.describe(ray.remote(given) if plain else given)
    options.pop("concurrency_groups", None)  # They stay with the class.
    for option, why in _REFUSED_OPTIONS.items():
        if options.get(option) not in (None, "", "default", "DEFAULT", "non_detached"):
            raise ValueError(f"The actors cannot have a {option}, because {why}.")
    # An actor that Ray restarted would have lost its state without a new epoch.
    options.update(max_restarts=0, max_task_retries=0)

    def create(bundle: Bundle) -> Any:
        strategy = PlacementGroupSchedulingStrategy(group, bundle.index)
        reserved = {k: v for k, v in bundle.resources.items() if k != "object_store_memory"}
        own = options | (submission.options_for(reserved) if plain else {})
        return cls.options(**own | {"scheduling_strategy": strategy}).remote(*args, **kwargs)

    return create


class ActorGroup:
    """Keeps one actor in each ready bundle, until it is closed.

    ``cls`` is an actor class, with or without ``.options()``, or a plain class, whose actors get
    all of their bundles' resources. The other arguments are for its constructor.

    When a bundle or its node drains, the actor's ``on_drain(deadline)`` is called if it has one,
    its calls in flight finish, and it is ended. One that dies is replaced.

    Examples:
        >>> class Scaler:
        ...     def __init__(self, factor):
        ...         self.factor = factor
        ...
        ...     def scale(self, number):
        ...         return self.factor * number
        >>> with rpg.ActorGroup(pg, Scaler, 10) as workers:
        ...     list(workers.map(lambda actor, item: actor.scale.remote(item), [1, 2]))
        [10, 20]
    """

    # A subclass may lower it. The other bundles then stay free.
    _most_actors = math.inf

    def __init__(
        self, group: ResizablePlacementGroup, cls: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        group_id = context.required_group_id(group)
        self._group = ResizablePlacementGroup.from_hex(group_id)
        routing.join(group_id)  # It refuses one of Serve's.
        self._group.wait(0, bundles=[])  # And this, one that is removed.
        self._create = _creator(self._group, cls, args, kwargs)
        self._concurrency_groups = (
            [] if inspect.isclass(cls) else submission.concurrency_groups(hooks.describe(cls)[0])
        )
        self._events, self._roster = self._group.watch(), Roster()
        for each in self._group.bundles():  # So that even the first read counts them.
            self._roster.expect(each.index, takes_an_actor(each))
        self._seats: dict[int, Seat] = {}
        self._places = Places(self._most_actors)
        self._keepers: set[asyncio.Task[None]] = set()
        # The bundles that cannot take the actor.
        self._unfit: set[int] = set()
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="rpg-actor-group", daemon=True)
        self._closers = session.current().closers
        self._closers.append(self.close)
        self._thread.start()

    def __enter__(self) -> ActorGroup:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A failure that no call has raised is raised here."""
        error = self._roster.unheard_error() if self.close in self._closers else None
        self.close()
        if kind is None and error is not None and not isinstance(error, GroupRemovedError):
            raise error

    def members(
        self, *, after: int | None = None, at_least: int = 0, timeout_s: float | None = None
    ) -> Members:
        """The actors that have finished starting, in order of rank.

        It first waits for an epoch later than ``after``, and for ``at_least`` members. After
        ``timeout_s`` it raises ``TimeoutError``.

        Examples:
            >>> class Worker:
            ...     pass
            >>> with rpg.ActorGroup(pg, Worker) as workers:
            ...     first = workers.members(at_least=1)
            ...     _ = pg.resize(2)
            ...     [member.rank for member in workers.members(after=first.epoch)]
            [0, 1]
        """
        timeout = math.inf if timeout_s is None else arguments.seconds(timeout_s, "timeout_s")
        return self._roster.read(
            -1 if after is None else arguments.integer(after, "after"),
            arguments.integer(at_least, "at_least"),
            timeout if timeout < threading.TIMEOUT_MAX else None,
        )

    def replace(self, member: Member) -> None:
        """Kills a member, such as one that hangs. Its bundle gets another if it can take one."""
        if not isinstance(member, Member):
            raise TypeError(f"member must come from members(), but is {member!r}.")
        self._roster.leave(member.bundle.index, member.actor)
        ray.kill(member.actor)

    def map(self, fn: Callable[[Any, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """As Ray's ``ActorPool.map``: ``fn(actor, item)`` makes a call, and results come in order.

        Actors that join get items too, and the item of one that is lost goes to another.
        """
        return self._mapping(fn, items).results(ordered=True)

    def map_unordered(self, fn: Callable[[Any, Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """As ``map``, with each result as soon as it is there."""
        return self._mapping(fn, items).results(ordered=False)

    def _mapping(self, fn: Callable[[Any, Any], Any], items: Iterable[Any]) -> Mapping:
        def is_going(member: Member) -> bool:
            staying = self._group.bundles(node_id=member.node_id, state="READY")
            return all(each.index != member.bundle.index or each.node_draining for each in staying)

        if not callable(fn):
            raise TypeError(f"fn must be a function of an actor and an item, not {fn!r}.")
        return Mapping(self, is_going, fn, iter(items))

    def close(self) -> None:
        """Kills the actors, as leaving the block or ``ray.shutdown()`` does. The bundles stay."""
        self._roster.fail(RuntimeError("The actor group is closed."))
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        with contextlib.suppress(ValueError):
            self._closers.remove(self.close)

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        try:
            await first_of(self._follow_bundles(), self._stopping.wait())
        except Exception as error:
            self._fail(error)
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def _fail(self, error: Exception) -> None:
        self._roster.fail(error)
        self._stopping.set()

    async def _follow_bundles(self) -> None:
        async for event in self._events:
            if event.index in self._seats:
                self._seats[event.index].update(event)
            elif event.state == BundleState.REMOVED:
                self._unfit.discard(event.index)
                self._roster.expect(event.index, False)
            elif event.index not in self._unfit:
                self._seats[event.index] = Seat(
                    event,
                    self._create,
                    self._roster,
                    self._places,
                    self._ping_s,
                    self._concurrency_groups,
                )
                keeper = asyncio.ensure_future(self._keep(event.index))
                self._keepers.add(keeper)
                keeper.add_done_callback(self._keepers.discard)
        raise GroupRemovedError(f"Placement group {self._group.id.hex()} was removed.")

    def _ping_s(self) -> float:
        return max(_PING_EVERY_S, len(self._seats) / _MOST_PINGS_A_SECOND)

    async def _keep(self, index: int) -> None:
        try:
            await self._seats[index].keep()
        except DoesNotFitError as error:
            self._unfit.add(index)
            if len(self._seats) == 1:
                self._fail(ValueError(str(error)))
            else:
                logger.warning("Bundle %d gets no actor. %s", index, error)
        except Exception as error:
            self._fail(error)
        finally:
            del self._seats[index]
            self._places.give_up(index)
            self._roster.expect(index, False)
