"""A node's DP ranks, which read each other's host tiers, in one child process."""

import copy
import time
from collections.abc import Sequence
from pathlib import Path

from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.hicache.node.neighbours import HEARTBEAT_S
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.rigs.host_rank import HostRankBench
from sgl_dsv4_pools.testing.rigs.host_spec import NodePlace, Prompt


class NodeBench(HostRankBench):
    _ranks: Sequence["NodeBench"] = ()

    def start_node(self, ours: bool, plan: HostPlan, num_ranks: int, launch: Path) -> None:
        for rank in self._ranks:
            rank.stop()
        self._ranks = ranks = []
        self._plan = plan  # the hook on SGLang's sizing reads it here
        for number in range(num_ranks):
            ranks.append(rank := copy.copy(self))
            rank.pool = self._pool(self.spec.shape)
            rank.start(ours, plan, place=NodePlace(launch, number) if ours else None)
        while ours and not all(rank._has_met(num_ranks - 1) for rank in ranks):
            time.sleep(HEARTBEAT_S)

    def computed_tokens(self, requests: Sequence[tuple[int, Prompt]], chunk: int) -> list[int]:
        """For each request, on the rank that it names."""
        computed = []
        for number, prompt in requests:
            self._served += 1
            served = self._ranks[number].serve(runtime.tokens_of(prompt, self._served), chunk)
            computed.append(served.tokens - served.from_device - served.from_host)
            self.step()
        return computed

    def step(self) -> None:
        for rank in self._ranks:
            HostRankBench.step(rank)

    def _has_met(self, count: int) -> bool:
        assert self.node and self.node.leader
        return sum(each.is_live for each in self.node.leader.neighbourhood.neighbours) == count
