"""A server that shards its KV beside one that does not: its tokens, and a step's cost."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.pool_configurator import DSV4PoolConfigurator
from sglang.srt.runtime_context import get_schedule
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.bench.timing import graph_ms
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.geometry.host_budget import GB
from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, WINDOW_TOKENS
from sgl_dsv4_pools.kernels import shard_select
from sgl_dsv4_pools.sharding.server.peers import Connect
from sgl_dsv4_pools.sharding.server.sizing import ShardedPoolConfigurator
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.rigs.indexer import StubBackend, hook_forward
from sgl_dsv4_pools.testing.rigs.sharded_backend import attended, pages_of, shards_of
from sgl_dsv4_pools.testing.rigs.sharded_pools import RECORD_FIELDS, records_at

_FLASH = PRESETS["flash"]
_BUDGET_BYTES = 40 * GB  # for a GPU's KV cache
_REQUESTS, _ROWS, _TOKENS = 8, 4, 1 << 17  # a verify step's, and each request's rows and length
C4_LAYERS = _FLASH.ratios.count(4)
_WINDOW_RATIOS = (0.002, 0.02)  # the first keeps an SWA page for every 128k tokens
_MODELLED_WORLD, _MODELLED_LINK_GB_PER_S = 8, 300
_DECODE = (
    *("--disaggregation-mode=decode", "--max-running-requests=256"),
    *("--speculative-algorithm=EAGLE", f"--speculative-num-draft-tokens={_ROWS}"),
)


def server_tokens(device: str) -> Iterator[Case]:
    for ratio in _WINDOW_RATIOS:
        for world in (2, 8):
            flags = [*_DECODE, f"--tp-size={world}", f"--swa-full-tokens-ratio={ratio}"]
            runtime.publish_settings(device, flags)
            name = f"server-tokens/w{world}"
            if ratio != _WINDOW_RATIOS[0]:
                name += f"/windows-{ratio}"
            # SGLang notes this as it resolves a real model's flags.
            with get_schedule().override(_swa_full_tokens_ratio_explicitly_set=True):
                tokens = _tokens(DSV4PoolConfigurator), _tokens(ShardedPoolConfigurator)
            yield Case(name, "tokens", *tokens, None)
    runtime.publish_settings(device)


def fixed_cost(connect: Connect, library_ms: float) -> Iterator[Case]:
    """A verify step of all c4 layers in a CUDA graph, on a shard that holds every page."""
    whole = _backend("cuda", _REQUESTS, _ROWS, C4_LAYERS)
    (shard,) = shards_of(whole, 1, Settings().scratch_bytes, connect)

    def step(backend: StubBackend) -> torch.Tensor | None:
        """Returns the pages that a shard's last layer attends to."""
        backend.build_metadata()
        pages = None
        for layer in range(C4_LAYERS):
            backend.run_layer(layer)
            if backend is shard:
                pages = attended(shard, layer)
        return pages

    replicated_ms, sharded_ms = graph_ms(lambda _: step(whole)), graph_ms(lambda _: step(shard))
    step(whole)
    is_right = _holds(whole, C4_LAYERS - 1, step(shard), shard.slots)
    yield Case("fixed-cost", "ms", library_ms, sharded_ms - replicated_ms, is_right)
    one, many = (graph_ms(_merging(whole, world)) for world in (1, _MODELLED_WORLD))
    added_ms = sharded_ms - replicated_ms + C4_LAYERS * (many - one)
    yield Case(f"fixed-cost/merging-w{_MODELLED_WORLD}", "ms", library_ms, added_ms, is_right)
    others = 1 - 1 / _MODELLED_WORLD
    moved = C4_LAYERS * whole.slots.numel() * sum(RECORD_FIELDS) * others
    added_ms += moved / _MODELLED_LINK_GB_PER_S / 1e6
    tokens = _TOKENS * added_ms / (replicated_ms * others)
    yield Case(f"modelled-break-even/w{_MODELLED_WORLD}", "tokens", None, tokens, None)


def _merging(whole: StubBackend, world: int) -> Callable[[int], None]:
    """The one part of a step that grows with the ranks."""
    (rows, k), device = whole.slots.shape, whole.slots.device
    table = whole.forward_metadata.indexer_metadata.page_table
    columns = torch.arange(table.shape[1], dtype=torch.int32, device=device).repeat(rows, 1)
    barriers = torch.zeros(1, dtype=torch.int64, device=device)
    outboxes = barriers.new_zeros((world, 2, rows, k))
    for rank, outbox in enumerate(outboxes):
        own = columns[:, rank::world].contiguous()
        scores = torch.randn((rows, own.shape[1] * PAGE_KEYS), device=device)
        keys = scores.topk(k).indices.int()
        shard_select.write_candidates(scores, keys, own, outbox, barriers.data_ptr())
    barriers += 1
    addresses = torch.tensor([outbox.data_ptr() for outbox in outboxes], device=device)
    out = shard_select.TopKIndices(*table.new_empty((2, rows, k)))
    return lambda _: shard_select.merge_candidates(
        addresses, outboxes.stride(1), barriers.data_ptr(), table, out
    )


def _backend(device: str, requests: int, rows: int, layers: int) -> StubBackend:
    hook_forward()
    whole = StubBackend(device, requests, _TOKENS, _TOKENS, layers=layers, verify_rows=rows)
    for layer in range(layers):
        pages_of(whole.token_to_kv_pool, "c4", layer).random_(256)
    whole.set_batch(ForwardMode.TARGET_VERIFY, [_TOKENS] * requests, [rows] * requests)
    whole.use_ours(Settings().scratch_bytes)
    return whole


def _holds(whole: StubBackend, layer: int, slab: torch.Tensor, places: torch.Tensor) -> bool:
    """Whether each row has the records that the replicated backend selected, in any order."""
    pages = pages_of(whole.token_to_kv_pool, "c4", layer)
    wanted, found = records_at(pages, whole.slots.long()), records_at(slab, places.long())
    return torch.equal(wanted.sum(1), found.sum(1))


def _tokens(sizer: type) -> int:
    config = SimpleNamespace(kv_source_layer_ids=(), index_topk=_FLASH.index_topk)
    model = SimpleNamespace(
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        index_head_dim=_FLASH.index_head_dim,
        context_len=1 << 20,
        window_size=WINDOW_TOKENS,
        compress_ratios=list(_FLASH.ratios),
        hf_config=config,
    )
    configurator = SimpleNamespace(
        kv_cache_dtype_str="fp8_e4m3",
        model_config=model,
        spec_algorithm=SpeculativeAlgorithm.EAGLE,
        layer_info=SimpleNamespace(start_layer=0, end_layer=len(_FLASH.ratios)),
        pp_size=1,
        sliding_window_size=WINDOW_TOKENS,
        page_size=LOGICAL_PAGE_TOKENS,
        attn_dp_size=1,
    )
    sizes = sizer(configurator).calculate_pool_sizes(_BUDGET_BYTES, LOGICAL_PAGE_TOKENS)
    return int(sizes.max_total_num_tokens)
