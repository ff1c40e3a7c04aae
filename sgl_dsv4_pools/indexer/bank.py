"""Plans for decode and verify by batch capacity, over one buffer that CUDA graphs can keep."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from sgl_dsv4_pools.geometry.indexer_scratch import Fold, bank_capacities, plan_fold


class BankPlan(NamedTuple):
    capacity: int  # requests
    group: int  # rows a request
    fold: Fold


class PlanBank:
    """`groups` are the rows a request that the server's batches have: 1, or K + 1 to verify."""

    def __init__(
        self,
        groups: Collection[int],
        max_requests: int,
        keys: int,
        k: int,
        cap_bytes: int,
        device: torch.device,
        by_rows: bool = False,
    ) -> None:
        self._plans = {
            group: [
                BankPlan(
                    capacity,
                    group,
                    plan_fold(capacity * group, keys, k, cap_bytes, group=group, by_rows=by_rows),
                )
                for capacity in bank_capacities(max_requests, group)
            ]
            for group in groups
        }
        self.keys = keys
        sizes = (plan.fold.scratch_bytes for plans in self._plans.values() for plan in plans)
        # Layers run one after another, so every plan can use the same memory.
        self.scratch = torch.empty(max(sizes, default=0) // 4, dtype=torch.int32, device=device)

    def choose(self, requests: int, group: int) -> BankPlan | None:
        """The smallest that covers the batch; or the largest, whose fold then splits it."""
        plans = self._plans.get(group)
        if not plans:
            return None
        return next((plan for plan in plans if plan.capacity >= requests), plans[-1])
