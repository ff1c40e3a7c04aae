"""The servers that cannot shard their KV, each with its way out."""

from collections.abc import Callable, Iterator

from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.flags import OPTIONS, Settings
from sgl_dsv4_pools.geometry.model import ModelShape

FLAG = OPTIONS["shard_kv"].flag
_EXCLUDED = (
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
)


def shard_refusals(
    settings: Settings,
    shape: ModelShape,
    role: str,
    backend: str,
    attn_tp: int,
    ranks_a_node: int,
    is_set: Callable[[str], object],
) -> Iterator[str]:
    """`is_set` takes one of SGLang's flags."""
    if attn_tp < 2:
        yield f"{FLAG} splits the KV over attention-TP ranks, and there is one. Raise --tp-size."
    if attn_tp > ranks_a_node:
        yield f"{FLAG} needs an attention-TP group on one node. Add --attn-dp-size, or drop it."
    if 4 not in shape.ratios or shape.kv_source_layers:
        yield f"{FLAG} splits V4's c4 layers, and this model has none or is V4.1. Drop it."
    yield from (f"{FLAG} cannot run with {f}. Drop either." for f in _EXCLUDED if is_set(f))
    needed = {
        "prefill": (features.INDEXER, features.PAIRING, features.HANDOFF),
        "decode": (features.INDEXER, features.PAIRING),
    }.get(role, (features.INDEXER,))
    for name in (name for name in (*needed, features.SHARD) if name in settings.disabled):
        yield f"{FLAG} needs {name}. Take that out of {OPTIONS['disabled'].flag}."
    if role != "null" and backend not in features.BACKENDS:
        yield f"{FLAG} hands over through nixl or mooncake, not {backend}. Choose one of those."
    listed = settings.shard_replicate_queries
    for layer in listed if isinstance(listed, tuple) else ():
        if shape.ratios[layer : layer + 1] != (4,):
            flag = OPTIONS["shard_replicate_queries"].flag
            yield f"{flag} names layer {layer}, which is no c4 layer. Name only those, or all."
