"""What a rank's manager is built with."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel, get_spec

from sgl_dsv4_pools.compat.connectors import KVArgs
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.pd.trouble import Trouble, trouble_of
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.protocol.checks import items_held
from sgl_dsv4_pools.protocol.description import NO_SPECULATION, Description
from sgl_dsv4_pools.protocol.messages import Bounds
from sgl_dsv4_pools.protocol.weights import WeightDigests


@dataclass(frozen=True)
class Options:
    features: Collection[str]
    layout: Layout  # of this rank
    description: Description
    staging_bytes: int  # 0 turns the gather off
    metric_labels: Mapping[str, str]
    on_dead_thread: Callable[[], None]
    weights: Callable[[], WeightDigests] = dict  # as loaded now

    @property
    def trouble(self) -> Trouble:
        return trouble_of(tuple(self.metric_labels.items()))


def describe(pool: TokenToKVPool, backend: str) -> Description:
    algorithm = get_spec().speculative_algorithm
    all_cp_ranks_send = envs.SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER.get()
    return Description.of(
        pool.layout,
        backend=backend,
        speculation=algorithm.upper().replace("NEXTN", "EAGLE") if algorithm else NO_SPECULATION,
        page_size=pool.page_size,
        sliding_window=pool.sliding_window,
        window_by_request=pool.request_window is not None,
        cp_shards=get_parallel().attn_cp_size > 1 and all_cp_ranks_send,
    )


def bounds_of(args: KVArgs) -> Bounds:
    """How many items every buffer of each kind holds."""
    return Bounds(
        items_held(args.kv_data_lens, args.kv_item_lens) or None,
        tuple(map(items_held, args.state_data_lens, args.state_item_lens)),
        items_held(args.aux_data_lens, args.aux_item_lens),
    )
