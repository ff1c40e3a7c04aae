"""The servers that cannot shard their KV, each with its way out."""

from collections.abc import Iterator

from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.flags import OPTIONS, Lookup, Settings
from sgl_dsv4_pools.geometry.model import ModelShape

FLAG = OPTIONS["shard_kv"].flag
_QUERIES = OPTIONS["shard_replicate_queries"].flag
PREFILL_GRAPHS = f"{FLAG} prefills outside graphs. Pass --cuda-graph-backend-prefill disabled."
NEEDS_FLASH_MLA = f"{_QUERIES} needs --dsv4-attn-backend flashmla. Drop it."
_NEEDED_BY_ROLE = {"prefill": (features.PAIRING, features.HANDOFF), "decode": (features.PAIRING,)}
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
        yield f"{FLAG} shards the KV over attention-TP ranks, and there is one. Raise --tp-size."
    if attn_tp > ranks_a_node:
        yield f"{FLAG} needs an attention-TP group on one node. Add --attn-dp-size, or drop it."
    if 4 not in shape.ratios or shape.kv_source_layers:
        yield f"{FLAG} shards V4's c4 layers, and this model has none or is V4.1. Drop it."
    for excluded in filter(setting, EXCLUDED_SETTINGS):
        yield f"{FLAG} cannot run with {excluded}. Drop either."
    if (setting("--attn-cp-size") or 1) > 1:
        yield f"{FLAG} cannot run with --attn-cp-size above 1. Drop either."
    if role == "null" and (padding := _why_decode_prefills(setting)):
        yield f"{FLAG} cannot run with {padding} and DP attention, except in a PD pair. Drop one."
    if role != "decode" and setting("--cuda-graph-backend-prefill") not in (None, "disabled"):
        yield PREFILL_GRAPHS
    for name in (features.INDEXER, *_NEEDED_BY_ROLE.get(role, ()), features.SHARD):
        if name in settings.disabled:
            yield f"{FLAG} needs {name}. Take that out of {OPTIONS['disabled'].flag}."
    if role != "null" and backend not in features.BACKENDS:
        yield f"{FLAG} transfers KV through nixl or mooncake, not {backend}. Choose one of those."
    listed = settings.shard_replicate_queries
    if listed and setting("--dsv4-attn-backend") not in (None, "auto", "flashmla"):
        yield NEEDS_FLASH_MLA
    if isinstance(listed, tuple):
        c4_layers = shape.owners(4, range(len(shape.ratios)))
        for layer in listed:
            if layer not in c4_layers:
                yield (
                    f"{_QUERIES} names layer {layer}, which is no c4 layer. "
                    "Name only those, or all."
                )


def _why_decode_prefills(setting: Lookup) -> str | None:
    """Padded to another DP rank's prefill, a decode step would gather all its requests' pages."""
    if (setting("--attn-dp-size") or 1) == 1 and not setting("--enable-dp-attention"):
        return None
    experts, forced = setting("--moe-a2a-backend"), "SGLANG_DEEPEP_V2_FORCE_MAX_LEN"
    if experts == "deepep_v2" and setting(forced):
        return forced
    return "--moe-a2a-backend pplx" if experts == "pplx" else None
