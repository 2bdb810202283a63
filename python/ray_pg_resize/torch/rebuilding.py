"""A worker between steps, if its state is built anew for each process group.

Meanwhile the state is in host memory: whole if it is replicated, and else as shards.
"""

from __future__ import annotations

import dataclasses
import os

import torch

from ray_pg_resize.torch import checkpoint, dtensors, keeping, transfer
from ray_pg_resize.torch.backup import Backup, Copy, to_host, view_of
from ray_pg_resize.torch.building import Builder
from ray_pg_resize.torch.messages import Halt, Join, Kept, Outcome, Save, Sharers, Written
from ray_pg_resize.torch.peers import Interrupted, Peers
from ray_pg_resize.torch.replica import SAVER_WAIT_S, Replica, Worker
from ray_pg_resize.torch.resharding import Sharding
from ray_pg_resize.torch.shards import Holding, Shards
from ray_pg_resize.torch.state import State, Tree


class RebuiltReplica(Replica):
    builds = True

    def __init__(self, worker: Worker, builder: Builder, total: int) -> None:
        super().__init__(worker, State([], worker.device), total, Sharers())
        self._builder, self._shards, self._is_live = builder, Shards(), False
        # Of the process group that it was built for: its epoch, its first step and its latest.
        self._epoch = self._first = self._reached = 0

    def before_step(self, number: int) -> None:
        super().before_step(number)
        self._reached = number
        settings, peers = self._worker.settings, self.peers
        saves = settings.saves_at(number)
        is_due = number > self._first and (saves or number % settings.mirror_every == 0)
        if peers is None or self.state.mesh is None or not is_due:
            return
        sharding = self._shards.mirror(peers, view_of(self.state, number))
        if saves and all(each for (each,) in peers.exchange([self._saver.wait(SAVER_WAIT_S)])):
            order = Save(sharding, (peers.join.rank,))
            self._saver.start(self._write, order, self._shards[sharding])

    def checkpoint(self) -> None:
        """A sharded one is written from the next mirror."""
        if self.state.mesh is None:
            super().checkpoint()

    def _pause(self, *, goes_back: bool) -> None:
        """A step that has failed leaves DDP and FSDP in no state to load anything."""
        if goes_back:
            self._is_live = False
            self._park(self.backup.last_good())
        elif self._is_live:
            self._park(self._take_present())
        self.backup.drop()

    def _park(self, copy: Copy | None) -> None:
        super()._park(copy)
        if copy is not None and copy.shards and self.joined is not None:
            sharding = Sharding(copy.step, self._epoch, self.joined.world_size)
            self._shards.add(sharding, self.joined.rank, copy)

    def _report(self, failure: Interrupted | None, outcome: Outcome | None) -> Halt:
        reached, self._reached, halt = self._reached, 0, super()._report(failure, outcome)
        return dataclasses.replace(halt, shards=self._shards.held(), reached=reached)

    def _let_others_go(self) -> None:
        """All have met at the end of the last step, and may yet need their group after the loop."""
        if not (self._is_live and self._link.step == self.total):
            self._leave()

    def _save(self, order: Save) -> None:
        if order.sharding is None:
            return super()._save(order)
        self._write(order, self._shards[order.sharding])

    def _write(self, order: Save, holding: Holding) -> None:
        from ray_pg_resize.torch import sharded_checkpoint

        sharding, settings = order.sharding, self._worker.settings
        assert sharding is not None
        name = keeping.name_for(sharding.step, settings.run_id, sharding.epoch, order.attempt)
        url, common, beat = f"{settings.folder}/{name}", holding.common, self._link.beat
        receipts = {
            at: sharded_checkpoint.write(url, common, holding.shards[at], at, sharding.parts, beat)
            for at in order.indexes
        }
        self._link.has_written(Written(name, sharding, receipts))

    def _regroup(self, join: Join) -> Peers:
        if join.keeps_group and self.peers is not None:
            self._parked = None
            return self.peers
        self._is_live = False
        self._builder.dismantle()
        if self._parked is not None and self._parked.shards:
            self._park(None)  # It is among the shards.
        if not join.hands_over:
            self._shards.keep_only(join.sharding)
        peers = self._connect(join)
        if join.reshard is not None:
            self._shards.reshard(peers, join.reshard)
        elif join.hands_over:
            self._spread(peers)
        else:
            self._take_up(peers)
        return peers

    def _spread(self, peers: Peers) -> None:
        own = self._parked if peers.join.rank == peers.join.source else None
        if (copy := transfer.spread(peers, own)) is not None:
            self._park(copy)

    def _take_up(self, peers: Peers) -> None:
        join = peers.join
        try:
            state = self.state = self._builder.build()
            self.backup = Backup(state)
            self._builder.allocate(state)
            if state.mesh is not None:
                self._take_up_shards(peers)
            else:
                self._take_up_whole(peers)
        except Exception as error:
            if peers.is_to_blame_for(error):
                raise Interrupted(str(error)) from None
            raise
        assert self._link.step is not None
        self._is_live, self._parked = True, None
        self._epoch, self._first = join.epoch, self._link.step

    def _take_up_whole(self, peers: Peers) -> None:
        join, link = peers.join, self._link
        if join.kept:
            self._park(None)
            self._load(transfer.download(link, join.kept, self.state, self._worker.function))
        elif join.rank == join.source and self._parked is None:
            self._builder.initialize(self.state)
            link.step = 0
        if join.behind and join.rank == join.source:
            self._park(self._take_present())
        self._spread(peers)
        if self._parked is not None:
            self._load(self._parked.tree())

    def _take_up_shards(self, peers: Peers) -> None:
        join, state, folder = peers.join, self.state, self._worker.settings.folder
        if state.mesh.mesh.tolist() != list(range(join.world_size)):
            raise ValueError(
                f"The model is sharded over {state.mesh}. Only one that is sharded over all the "
                "workers in one dimension, as by fully_shard(model), can be re-sharded."
            )
        if folder and os.path.isabs(folder) and not os.path.exists(f"{folder}/{keeping.LOCK}"):
            raise checkpoint.not_shared(folder)
        if join.sharding is not None:
            holding = self._shards[join.sharding]
            tree, shards = holding.common.tree(), holding.shards[join.rank]
        elif join.kept is not None:
            tree, shards = self._read(join.kept, join)
        else:
            self._builder.initialize(state)
            view = view_of(state, 0)
            own = to_host(view.without_shards()) if join.rank == join.source else None
            if (common := transfer.spread(peers, own)) is None:
                self._link.step = 0
                return
            tree, shards = common.tree(), view.shards
        self._load(dtensors.filled(tree, shards, state.mesh))

    def _read(self, kept: Kept, join: Join) -> tuple[Tree, list[torch.Tensor]]:
        from ray_pg_resize.torch import sharded_checkpoint

        function, beat = self._worker.function, self._link.beat
        try:
            if not kept.is_sharded:
                raise ValueError("the state is sharded, and it is not")
            return sharded_checkpoint.read(
                str(kept.found_at), self.state, function, join.rank, join.world_size, beat
            )
        except Exception as error:
            raise checkpoint.cannot_resume(kept.found_at, error) from error
