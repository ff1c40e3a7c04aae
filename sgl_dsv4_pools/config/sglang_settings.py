"""SGLang's flags and variables that bear on the cache, and the releases that have them."""

from typing import NamedTuple

from sgl_dsv4_pools.config.flags import OPTIONS
from sgl_dsv4_pools.config.hicache import TORCH_ALLOCATOR
from sgl_dsv4_pools.config.releases import number

SWITCH, COUNT, INTEGER, TOKENS, RATIO, SHARE, TEXT = range(7)


class Setting(NamedTuple):
    kind: int | tuple[str, ...]  # or the choices
    default: object = None
    aliases: tuple[str, ...] = ()
    least: int = 1  # of a COUNT


SETTINGS = {
    "--model-path": Setting(TEXT, aliases=("--model",)),
    "--served-model-name": Setting(TEXT),
    "--tp-size": Setting(COUNT, 1, ("--tensor-parallel-size", "--tp")),
    "--pp-size": Setting(COUNT, 1, ("--pipeline-parallel-size", "--pp")),
    "--dp-size": Setting(COUNT, 1, ("--data-parallel-size", "--dp")),
    "--attn-dp-size": Setting(COUNT, 1, ("--attention-data-parallel-size",)),
    "--attn-cp-size": Setting(COUNT, 1, ("--attention-context-parallel-size",)),
    "--dcp-size": Setting(COUNT, 1, ("--decode-context-parallel-size",)),
    "--nnodes": Setting(COUNT, 1),
    "--enable-dp-attention": Setting(SWITCH, False),
    "--enable-prefill-cp": Setting(SWITCH, False),
    "--cp-strategy": Setting(("interleave", "zigzag")),
    "--ep-size": Setting(COUNT, 1, ("--expert-parallel-size", "--ep")),
    "--enable-encoder-swa-bounded-replay": Setting(SWITCH, False),
    "--use-ray": Setting(SWITCH, False),
    "--disaggregation-mode": Setting(("null", "prefill", "decode"), "null"),
    "--disaggregation-transfer-backend": Setting(
        ("mooncake", "nixl", "ascend", "fake", "mori", "mooncake_tcp"), "mooncake"
    ),
    "--disaggregation-decode-extra-slots": Setting(COUNT, least=0),
    "--disaggregation-decode-enable-radix-cache": Setting(SWITCH, False),
    "--disaggregation-enable-kv-checksum": Setting(SWITCH, False),
    "--page-size": Setting(COUNT),
    "--kv-cache-dtype": Setting(TEXT, "auto"),
    "--max-total-tokens": Setting(TOKENS),
    "--max-running-requests": Setting(COUNT),
    "--chunked-prefill-size": Setting(INTEGER),
    "--swa-full-tokens-ratio": Setting(SHARE),
    "--swa-prefix-tails": Setting(COUNT, least=0),
    "--mem-fraction-static": Setting(TEXT),
    "--disable-radix-cache": Setting(SWITCH, False),
    "--enable-session-radix-cache": Setting(SWITCH, False),
    "--radix-eviction-policy": Setting(TEXT, "lru"),
    "--disable-overlap-schedule": Setting(SWITCH, False),
    "--context-length": Setting(TEXT, ""),
    "--enable-hisparse": Setting(SWITCH, False),
    "--dsv4-attn-backend": Setting(("auto", "flashmla", "flashmla_mega", "trtllm"), "auto"),
    "--enable-deepseek-v4-fp4-indexer": Setting(SWITCH, False),
    "--speculative-algorithm": Setting(TEXT),
    "--speculative-num-steps": Setting(COUNT, least=0),
    "--speculative-eagle-topk": Setting(COUNT),
    "--speculative-num-draft-tokens": Setting(COUNT),
    "--speculative-dspark-block-size": Setting(COUNT),
    "--enable-hierarchical-cache": Setting(SWITCH, False, ("--enable-hicache",)),
    "--hicache-size": Setting(COUNT, 0, least=0),
    "--hicache-ratio": Setting(RATIO),
    "--hicache-host-memory-fraction": Setting(SHARE),
    "--hicache-write-policy": Setting(
        ("write_back", "write_through", "write_through_selective"), "write_through"
    ),
    "--hicache-io-backend": Setting(("direct", "kernel", "kernel_ascend"), "kernel"),
    "--hicache-mem-layout": Setting(
        (
            *("layer_first", "layer_first_kv_split", "page_first", "page_first_direct"),
            *("page_first_kv_split", "page_head", "page_unified"),
        ),
        "page_first",
    ),
    "--hicache-storage-backend": Setting(TEXT),
    "--hicache-storage-key-scheme": Setting(TEXT),
    "--hicache-host-memory-mode": Setting(TEXT),
    "--enable-memory-saver": Setting(SWITCH, False),
    "SGLANG_HUGEPAGE_SIZE": Setting(TEXT),
    "SGLANG_MOONCAKE_CUSTOM_MEM_POOL": Setting(TEXT),
    **dict.fromkeys(TORCH_ALLOCATOR, Setting(TEXT)),
    "SGLANG_OPT_USE_ONLINE_COMPRESS": Setting(SWITCH, False),
    "SGLANG_EXPERIMENTAL_ONLINE_C128_MTP": Setting(SWITCH, False),
    "SGLANG_DSV4_KV_LAYOUT": Setting(("v4", "v41", "v41_new", "auto"), "v4"),
    "SGLANG_DSV4_COMPRESSED_KV_LAYOUT": Setting(("auto", "fp8", "fp4"), "auto"),
    "SGLANG_DSV4_COMPRESS_STATE_DTYPE": Setting(("float32", "fp32", "bfloat16", "bf16"), "fp32"),
    "SGLANG_OPT_SM120_DIRECT_SWA_KV": Setting(SWITCH, False),
    "SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER": Setting(SWITCH, False),
    "SGLANG_OPT_RELEASE_PREFILL_SWA": Setting(SWITCH, False),
    "SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW": Setting(TEXT),
    "SGLANG_OPT_SWA_SPLIT_LEAF_ON_INSERT": Setting(TEXT),
    "SGLANG_OPT_SWA_EVICT_DROP_PAGE_MARGIN": Setting(TEXT),
    "SGLANG_RADIX_DISABLE_REUSE": Setting(TEXT),
    "SGLANG_ENABLE_UNIFIED_RADIX_TREE": Setting(TEXT),
    "SGLANG_PLUGINS": Setting(TEXT),
    **{
        name: Setting(SWITCH if "action" in option.argparse_options else TEXT)
        for option in OPTIONS.values()
        for name in (option.flag, option.variable)
    },
}


class Change(NamedTuple):
    """From `since` to just before `until`, a variable works otherwise than it did, or not yet."""

    effect: str
    fix: str
    since: str = "0"
    until: str = "999"

    def holds_in(self, release: str) -> bool:
        return number(self.since) <= number(release) < number(self.until)


def _retired(fix: str) -> list[Change]:
    removed = "has removed it, and will not start with it"
    return [Change("deprecates it", fix, "0.5.22", "1.0"), Change(removed, fix, "1.0")]


def _added(fix: str) -> list[Change]:
    return [Change("does not have it yet", fix, until="0.5.22")]


_NOT_READ = Change("no longer reads it", "Remove it.")
CHANGES: dict[str, list[Change]] = {
    "SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW": _retired(
        "Rename it to SGLANG_OPT_RELEASE_PREFILL_SWA."
    ),
    "SGLANG_OPT_RELEASE_PREFILL_SWA": _added(
        "Write SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW."
    ),
    "SGLANG_OPT_SWA_SPLIT_LEAF_ON_INSERT": [_NOT_READ],
    "SGLANG_OPT_SWA_EVICT_DROP_PAGE_MARGIN": [_NOT_READ],
    "SGLANG_RADIX_DISABLE_REUSE": [
        _NOT_READ._replace(fix="Remove it; --disable-radix-cache turns reuse off.")
    ],
    "SGLANG_ENABLE_UNIFIED_RADIX_TREE": [_NOT_READ],
}

# Real names that would otherwise pass for an abbreviation.
LOOKALIKES = (
    "--disaggregation-decode-enable-offload-kvcache",
    "--dwdp-size",
    "--enable-decoder-swa-bounded-replay",
    "--max-running-requests-cap",
    "--moe-data-parallel-size",
    "--no-enable-decoder-swa-bounded-replay",
)
