"""The KV transfer and pairing, as features of a scheduler. One connector manager serves both."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from sgl_dsv4_pools.compat.api_check import Hook, StartupError
from sgl_dsv4_pools.compat.connectors import PDFunctions
from sgl_dsv4_pools.compat.feature import Context, Feature, bypassed
from sgl_dsv4_pools.compat.server import KVCacheConfigurator, SchedulerState
from sgl_dsv4_pools.config.features import GATHER, HANDOFF, PAIRING
from sgl_dsv4_pools.pd.connectors import manager_class
from sgl_dsv4_pools.pd.hooks import hooks_of
from sgl_dsv4_pools.pd.options import add_description, options_of
from sgl_dsv4_pools.pd.rank import rank_of


class KVTransfer(Feature):
    def hooks(self) -> Iterator[Hook]:
        yield from hooks_of(HANDOFF)
        if PAIRING in self.context.off:
            yield _manager_hook(self.context)

    def start(self) -> None:
        queue = getattr(self.context.scheduler, "disagg_prefill_bootstrap_queue", None)
        if queue is not None and not hasattr(queue.kv_manager, "dsv4_pools"):
            raise bypassed("KV manager", type(queue.kv_manager))
        if queue is not None and not rank_of(queue.kv_manager).options.staging_bytes:
            self.context.turn_off(GATHER, "see the warning about Mooncake")


class Gather(Feature):
    def hooks(self) -> Iterator[Hook]:
        yield KVCacheConfigurator._profile_available_bytes, "AFTER", self._less_staging

    def _less_staging(self, available_bytes: int, *_: object, **__: object) -> int:
        staging_bytes = self.context.staging_bytes
        if available_bytes <= staging_bytes:
            raise StartupError(
                f"dsv4-pools: {staging_bytes >> 20} MiB of staging would use up the "
                f"{available_bytes >> 20} MiB left for the KV cache. "
                "Lower --dsv4-pools-staging-mb or raise --mem-fraction-static."
            )
        return available_bytes - staging_bytes


class Pairing(Feature):
    def hooks(self) -> Iterator[Hook]:
        yield from hooks_of(PAIRING)
        yield SchedulerState.get_internal_state, "AFTER", partial(add_description, self.context)
        yield _manager_hook(self.context)


def _manager_hook(context: Context) -> Hook:
    ours = manager_class(context.server.backend)

    def choose(found: type, transfer_backend: Any, class_type: Any) -> type:
        if (transfer_backend.value, class_type.name) != (context.server.backend, "MANAGER"):
            return found
        if not issubclass(ours, found):
            raise bypassed("KV manager", found)
        manager: Any = ours
        manager.options = options_of(context)
        return context.adapt_manager(manager)

    return PDFunctions.get_kv_class, "AFTER", choose
