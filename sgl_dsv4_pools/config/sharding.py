"""The servers that cannot shard their KV, each with its way out."""

from collections.abc import Iterator

from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.flags import OPTIONS, Lookup, Settings
from sgl_dsv4_pools.geometry.model import ModelShape

FLAG, _QUERIES = OPTIONS["shard_kv"].flag, OPTIONS["shard_replicate_queries"].flag
PREFILL_GRAPHS = f"{FLAG} prefills outside graphs. Pass --cuda-graph-backend-prefill disabled."
NEEDS_FLASH_MLA = f"{_QUERIES} needs --dsv4-attn-backend flashmla. Drop it."
EXCLUDED_SETTINGS = (
    "--enable-hierarchical-cache",
    "--enable-hisparse",
    "--enable-unified-cache-external-linker",
    "--enable-lmcache",
    "--enable-flexkv",
    features.KV_CHECKSUM,
    "--disaggregation-decode-enable-offload-kvcache",
    "--enable-pd-role-switch",
    "--enable-prefill-cp",
    "--enable-mixed-chunk",
    "--enable-two-batch-overlap",
    "--enable-memory-saver",
    "--enable-nvidia-megakernel",
    "--enable-return-indexer-topk",
    # Each rank closes sessions by its own clock, after which their page ids differ.
    "--enable-streaming-session",
    "--enable-session-radix-cache",
    # These run batches of more rows than the exchange is sized for.
    "--speculative-adaptive",
    "SGLANG_FLASHINFER_AUTOTUNE_EXTEND",
    "SGLANG_PP_PARALLEL_DEEPGEMM_WARMUP",
)


def shard_refusals(
    settings: Settings,
    shape: ModelShape,
    role: str,
    backend: str,
    attn_tp: int,
    ranks_a_node: int,
    setting: Lookup,
) -> Iterator[str]:
    if attn_tp < 2:
        yield f"{FLAG} splits the KV over attention-TP ranks, and there is one. Raise --tp-size."
    if attn_tp > ranks_a_node:
        yield f"{FLAG} needs an attention-TP group on one node. Add --attn-dp-size, or drop it."
    if 4 not in shape.ratios or shape.kv_source_layers:
        yield f"{FLAG} splits V4's c4 layers, and this model has none or is V4.1. Drop it."
    yield from (
        f"{FLAG} cannot run with {f}. Drop either." for f in EXCLUDED_SETTINGS if setting(f)
    )
    if (setting("--attn-cp-size") or 1) > 1:
        yield f"{FLAG} cannot run with --attn-cp-size above 1. Drop either."
    if role == "null" and (padding := _why_decode_prefills(setting)):
        yield f"{FLAG} cannot run with {padding} and DP attention, except in a PD pair. Drop one."
    if role != "decode" and setting("--cuda-graph-backend-prefill") not in (None, "disabled"):
        yield PREFILL_GRAPHS
    needed = {
        "prefill": (features.INDEXER, features.PAIRING, features.HANDOFF),
        "decode": (features.INDEXER, features.PAIRING),
    }.get(role, (features.INDEXER,))
    for name in (name for name in (*needed, features.SHARD) if name in settings.disabled):
        yield f"{FLAG} needs {name}. Take that out of {OPTIONS['disabled'].flag}."
    if role != "null" and backend not in features.BACKENDS:
        yield f"{FLAG} hands over through nixl or mooncake, not {backend}. Choose one of those."
    listed = settings.shard_replicate_queries
    if listed and setting("--dsv4-attn-backend") not in (None, "auto", "flashmla"):
        yield NEEDS_FLASH_MLA
    for layer in listed if isinstance(listed, tuple) else ():
        if shape.ratios[layer : layer + 1] != (4,):
            yield f"{_QUERIES} names layer {layer}, which is no c4 layer. Name only those, or all."


def _why_decode_prefills(setting: Lookup) -> str | None:
    """Padded to another DP rank's prefill, a decode step would gather all its requests' pages."""
    if (setting("--attn-dp-size") or 1) == 1 and not setting("--enable-dp-attention"):
        return None
    experts, forced = setting("--moe-a2a-backend"), "SGLANG_DEEPEP_V2_FORCE_MAX_LEN"
    if experts == "deepep_v2" and setting(forced):
        return forced
    return "--moe-a2a-backend pplx" if experts == "pplx" else None
