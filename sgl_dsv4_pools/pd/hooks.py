"""The connector hooks that both roles need. SGLang calls a request's place in one its room."""

from functools import partial

from sglang.srt.disaggregation.base.conn import KVPoll

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.connectors import (
    CommonKVManager,
    KVManager,
    MooncakeTransferEngine,
)
from sgl_dsv4_pools.pd.decode import hooks as decode_hooks
from sgl_dsv4_pools.pd.fence import starting_transport
from sgl_dsv4_pools.pd.hook_table import HookTable, Stock
from sgl_dsv4_pools.pd.prefill import hooks as prefill_hooks
from sgl_dsv4_pools.pd.prefill.rank import PrefillRank
from sgl_dsv4_pools.pd.rank import rank_of

HOOKS = HookTable()
replaces = HOOKS.replaces


def hooks_of(feature: str) -> list[Hook]:
    """Of both roles, as a server may switch its role."""
    tables = (HOOKS, prefill_hooks.HOOKS, decode_hooks.HOOKS)
    return [hook for table in tables for hook in table.by_feature[feature]]


@replaces(CommonKVManager._serve_control_messages)
def serve_messages(
    stock: Stock, manager: KVManager, recv: object, parse: Stock, handle: Stock
) -> None:
    """On prefill, this is where each decode rank and each request is checked."""
    rank = rank_of(manager)
    if isinstance(rank, PrefillRank):
        parse, handle = partial(rank.decodes.parse, parse), partial(rank.decodes.handle, handle)

    def parse_or_drop(frames: list[bytes]) -> object:
        try:
            return parse(frames)
        except Exception as error:  # SGLang drops a message only for a ValueError
            raise ValueError(f"{type(error).__name__}: {error}") from error

    rank.run_vital(partial(stock, recv, parse_or_drop, handle))


@replaces(CommonKVManager.record_failure)
def count_failure(
    stock: Stock, manager: KVManager, bootstrap_room: int, failure_reason: str
) -> None:
    rank_of(manager).health.failed(bootstrap_room, failure_reason)
    stock(bootstrap_room, failure_reason)


@replaces(CommonKVManager.update_status)
def count_outcome(stock: Stock, manager: KVManager, bootstrap_room: int, status: int) -> None:
    if status == KVPoll.Success:
        rank_of(manager).health.served()
    elif status == KVPoll.Failed and (reason := manager.failure_records.get(bootstrap_room)):
        # Prefill concludes a room without `record_failure`.
        rank_of(manager).health.failed(bootstrap_room, reason)
    stock(bootstrap_room, status)


@replaces(MooncakeTransferEngine.constructor)
def note_ports(stock: Stock, _: object, *args: object, **kwargs: object) -> None:
    with starting_transport():
        stock(*args, **kwargs)
