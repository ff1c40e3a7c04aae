"""Settings that SGLang's parser takes, and that it then refuses to run together."""

from collections.abc import Iterator

from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import Launch

_HICACHE, _NO_RADIX = "--enable-hierarchical-cache", "--disable-radix-cache"
_LINKER, _STORAGE = "--enable-unified-cache-external-linker", "--hicache-storage-backend"
_SPECULATION, _TWO_BATCHES = "--speculative-algorithm", "--enable-two-batch-overlap"
_OFFLOAD = "--disaggregation-decode-enable-offload-kvcache"
_REPLAY, _TRTLLM = "--enable-encoder-swa-bounded-replay", "--dsv4-attn-backend trtllm"
# Traits of a server that no one flag decides.
_V4, _V41, _PD, _DECODE = "V4", "V4.1", "PD disaggregation", "--disaggregation-mode decode"
_DP, _CP, _PP = "DP attention", "context parallelism", "--pp-size above 1"
_EP = "expert parallelism"
_DECODE_RADIX, _ATTN_CP = "decode's radix cache", "--attn-cp-size above 1"
_LATE_PP = "--pp-size above 1 on decode or over NIXL"
_WRITE_THROUGH = "a HiCache whose --hicache-write-policy is not write_back"
_STORED = f"a HiCache that has a {_STORAGE}"
ALLOCATION_POLICY, LATE_ALLOCATION = "--disaggregation-decode-allocation-policy", "prefill_complete"

# A setting is a flag, a flag with one value, or a trait.
EXCLUDES = {
    _OFFLOAD: (_V4, _V41),
    _LINKER: (_HICACHE, _NO_RADIX, _STORAGE, "--radix-cache-backend"),
    "--enable-lmcache": (
        *(_HICACHE, _LINKER, _NO_RADIX, _SPECULATION, _DP, _PD),
        "--enable-streaming-session",
    ),
    _REPLAY: (
        *(_DECODE, _CP, _TRTLLM),
        *("--enable-mixed-chunk", "--enable-lora", "--enable-session-radix-cache"),
    ),
    "--enable-hisparse": (_TRTLLM,),
    "--engram-config": (_V4,),
    _TWO_BATCHES: (_V41,),
    "--max-running-requests-cap": (_PP,),
    "--enable-prefill-weight-versions": (_HICACHE, _LINKER, _PD),
    "--enable-response-store": (_PD,),
    "--enable-watermark": (_PD,),
    "--enable-torch-compile": ("--disable-cuda-graph-padding",),
    f"{ALLOCATION_POLICY} {LATE_ALLOCATION}": (
        *(_DECODE_RADIX, _WRITE_THROUGH, _STORED, _ATTN_CP, _LATE_PP),
        *("--enable-pd-role-switch", "--enable-hisparse", "--encoder-only", "--language-only"),
        *(f"--disaggregation-transfer-backend {name}" for name in ("ascend", "fake", "mori")),
        *("SGLANG_DISAGG_STAGING_BUFFER", "SGLANG_RUST_SERVER"),
    ),
}
EXCLUDES_UNDER_PD = {"--enable-pd-role-switch": (_SPECULATION, _PP, _EP)}
NEEDS = {
    "--enable-linker-mla-dedup": _LINKER,
    "--disaggregation-decode-radix-cache-prompt-only": "--disaggregation-decode-enable-radix-cache",
    "--disaggregation-decode-retraction-backup host_pool": _DECODE,
    "--retraction-policy priority": "--enable-priority-scheduling",
    f"{ALLOCATION_POLICY} {LATE_ALLOCATION}": _PD,
}
NEEDS_UNDER_HICACHE = {
    "--hicache-host-memory-mode buffer_only": _STORAGE,
    "--hicache-storage-key-scheme unified": _STORAGE,
}


def combination_findings(launch: Launch, shape: ModelShape) -> Iterator[Finding]:
    traits = _traits(launch, shape)

    def has(setting: str) -> bool:
        if setting in traits:
            return traits[setting]
        flag, _, value = setting.partition(" ")
        return launch.lookup(flag) == value if value else bool(launch.lookup(flag))

    def error(setting: str, message: str) -> Finding:
        return Finding("error", launch.place_of(setting.split()[0]), f"{setting} {message}")

    for setting, others in (EXCLUDES | (EXCLUDES_UNDER_PD if has(_PD) else {})).items():
        for other in filter(has, others if has(setting) else ()):
            if other in (_V4, _V41):
                yield error(setting, f"does not work for DeepSeek-{other}. Drop it.")
            else:
                yield error(setting, f"cannot run with {other}. Drop either.")
    for setting, needed in (NEEDS | (NEEDS_UNDER_HICACHE if has(_HICACHE) else {})).items():
        if has(setting) and not has(needed):
            yield error(setting, f"needs {needed}. Add that, or drop it.")


def _traits(launch: Launch, shape: ModelShape) -> dict[str, bool]:
    is_decode = launch.role == "decode"
    return {
        _V4: not shape.kv_source_layers,
        _V41: bool(shape.kv_source_layers),
        _PD: launch.role != "null",
        _DECODE: is_decode,
        _DP: launch.attn_dp > 1,
        _CP: launch.attn_cp > 1,
        _PP: launch["--pp-size"] > 1,
        _EP: launch["--ep-size"] > 1 or launch.lookup("--moe-a2a-backend") not in (None, "none"),
        _DECODE_RADIX: is_decode and launch["--disaggregation-decode-enable-radix-cache"],
        _ATTN_CP: launch["--attn-cp-size"] > 1,
        _LATE_PP: launch["--pp-size"] > 1 and (is_decode or launch.backend == "nixl"),
        _WRITE_THROUGH: launch[_HICACHE] and launch["--hicache-write-policy"] != "write_back",
        _STORED: launch[_HICACHE] and bool(launch[_STORAGE]),
    }
