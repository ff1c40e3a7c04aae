"""What one server would refuse, or not do as its settings say."""

from collections.abc import Iterator

from sgl_dsv4_pools.config.availability import refuse_unavailable
from sgl_dsv4_pools.config.features import (
    BACKENDS,
    CHECKSUM,
    DECODE_CACHE,
    DECODE_RADIX,
    HOST,
    KV_CHECKSUM,
    PAIRING,
    WINDOW_FIT,
)
from sgl_dsv4_pools.config.flags import OPTIONS
from sgl_dsv4_pools.config.hicache import why_stock_path
from sgl_dsv4_pools.config.releases import FULL_RELEASE, gets_every_feature
from sgl_dsv4_pools.config.sharding import FLAG as SHARD_FLAG
from sgl_dsv4_pools.config.sharding import shard_refusals
from sgl_dsv4_pools.geometry.device_budget import swa_pages_to_serve, swa_shortfall
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import HOPPER, SM100, Launch
from sgl_dsv4_pools.planning.rules.combinations import combination_findings
from sgl_dsv4_pools.protocol.description import NO_SPECULATION

MAX_DRAFT_TOKENS = 10  # what a c4 ring of 16 rows keeps beside its two blocks
_HICACHE, _ALGORITHM = "--enable-hierarchical-cache", "--speculative-algorithm"
_ONLINE, _ATTENTION = "SGLANG_OPT_USE_ONLINE_COMPRESS", "--dsv4-attn-backend"
_LAYOUT, _COMPRESSED = "SGLANG_DSV4_KV_LAYOUT", "SGLANG_DSV4_COMPRESSED_KV_LAYOUT"

Rule = tuple[object, str, str]  # whether it is broken, the setting to point at, what to say


def server_findings(
    launch: Launch, shape: ModelShape, release: str, gpu: str | None = None
) -> Iterator[Finding]:
    rules = (
        *_parallelism(launch, shape),
        *_speculation(launch, shape),
        *_formats(launch, shape, gpu),
        *_by_generation(launch, shape),
        *_prefix_cache(launch, release),
        *_plugin(launch, release),
        *((True, SHARD_FLAG, reason) for reason in refusals_to_shard(launch, shape)),
    )
    yield from (Finding("error", launch.place_of(key), text) for is_so, key, text in rules if is_so)
    yield from combination_findings(launch, shape)
    try:
        if (tokens := launch["--max-total-tokens"]) and launch["--pp-size"] <= len(shape.ratios):
            require_swa_pages(launch, launch.stages(shape)[0].plan(tokens).swa_pages, release)
    except ConfigError as error:
        yield Finding("error", launch.place_of("--max-total-tokens"), str(error))
    for is_so, key, text in _without_effect(launch):
        if is_so:
            yield Finding("warning", launch.place_of(key), text)


def refusals_to_shard(launch: Launch, shape: ModelShape) -> Iterator[str]:
    if launch.plugin.shard_kv:
        ranks = launch.attn_tp, launch.ranks_a_node
        yield from shard_refusals(
            launch.plugin, shape, launch.role, launch.backend, *ranks, launch.lookup
        )


def require_swa_pages(launch: Launch, swa_pages: int, release: str) -> None:
    """As a server with the plugin does at start-up. A stock one starts, and hangs."""
    if launch.role == "decode":
        return
    plugin = launch.plugin
    is_fitted = plugin.enabled and gets_every_feature(release) and WINDOW_FIT not in plugin.disabled
    needed = swa_pages_to_serve(
        max(launch["--chunked-prefill-size"] or 0, 0) // launch.attn_dp,
        launch.context_tokens,
        frees_late=launch["--disable-radix-cache"] and not is_fitted,
        overlaps=not launch["--disable-overlap-schedule"],
    )
    if reason := swa_shortfall(swa_pages, needed):
        raise ConfigError(reason)


def _parallelism(launch: Launch, shape: ModelShape) -> Iterator[Rule]:
    tp, pp, dp, cp = launch["--tp-size"], launch["--pp-size"], launch.attn_dp, launch.attn_cp
    mode, chunk = launch["--disaggregation-mode"], launch["--chunked-prefill-size"] or 0
    yield (
        "--disaggregation-mode" in launch.given and mode != launch.role,
        "--disaggregation-mode",
        f"--disaggregation-mode is {mode} on a server whose role is {launch.role}. Correct it.",
    )
    yield (
        tp % (dp * cp),
        "--tp-size",
        f"--tp-size {tp} does not divide into {dp} attention-DP by {cp} CP ranks. "
        f"Make it a multiple of {dp * cp}.",
    )
    yield (
        tp * pp % launch["--nnodes"],
        "--nnodes",
        f"{tp * pp} ranks do not divide over --nnodes {launch['--nnodes']}. Change either.",
    )
    yield (
        launch.replicas > 1 and launch["--nnodes"] > 1,
        "--dp-size",
        "--dp-size replicas cannot span nodes. For DP attention write --attn-dp-size.",
    )
    yield (
        not tp % (dp * cp) and shape.output_groups % launch.attn_tp,
        "--tp-size",
        f"attention TP of {launch.attn_tp} does not divide the model's {shape.output_groups} "
        "output groups. Change --tp-size, or add --attn-dp-size.",
    )
    yield (
        launch["--enable-prefill-cp"] and launch["--cp-strategy"] != "interleave",
        "--enable-prefill-cp",
        "V4's context-parallel prefill needs --cp-strategy interleave. Pass that.",
    )
    yield (
        launch.role == "prefill" and launch.backend == "fake",
        "--disaggregation-transfer-backend",
        "a prefill server cannot use the fake transfer backend. Choose nixl or mooncake.",
    )
    yield (
        pp > len(shape.ratios),
        "--pp-size",
        f"--pp-size {pp} is more than the model's {len(shape.ratios)} layers. Lower it.",
    )
    yield (
        launch["--dcp-size"] > 1,
        "--dcp-size",
        "DeepSeek-V4's pools cannot serve decode context parallelism. Drop --dcp-size.",
    )
    yield (
        launch["--enable-prefill-cp"] and (dp > 1 or tp > 8),
        "--enable-prefill-cp",
        "V4's context-parallel prefill takes no DP attention and at most 8 ranks. Drop either.",
    )
    yield (
        chunk > 0 and launch.role != "decode" and chunk // dp % LOGICAL_PAGE_TOKENS,
        "--chunked-prefill-size",
        f"a chunk of {chunk // dp:,} tokens for each attention-DP rank is not whole pages. "
        f"Make --chunked-prefill-size a multiple of {LOGICAL_PAGE_TOKENS * dp:,}.",
    )


def _speculation(launch: Launch, shape: ModelShape) -> Iterator[Rule]:
    if launch.speculation == NO_SPECULATION:
        return
    algorithm, steps = launch[_ALGORITHM], "--speculative-num-steps"
    drafts, count = launch.draft_tokens(shape), "--speculative-num-draft-tokens"
    yield (
        algorithm not in ("EAGLE", "DSPARK"),
        _ALGORITHM,
        f"SGLang runs V4 with EAGLE or DSPARK, spelled so, and not {algorithm[:40]}. "
        f"For MTP pass {_ALGORITHM} EAGLE.",
    )
    yield (
        algorithm == "EAGLE" and (launch["--speculative-eagle-topk"] != 1 or launch[steps] is None),
        _ALGORITHM,
        f"EAGLE on V4 needs both --speculative-eagle-topk 1 and {steps}. Pass them.",
    )
    yield (
        drafts > MAX_DRAFT_TOKENS,
        steps if steps in launch.given else count,
        f"{drafts} draft tokens overrun the c4 state ring, which serves "
        f"{MAX_DRAFT_TOKENS}. Draft fewer.",
    )
    yield (
        algorithm == "DSPARK" and launch[count] not in (None, drafts),
        count,
        f"DSpark drafts in blocks of {drafts - 1}, so {count} can only be {drafts}. Drop it.",
    )
    may_be_online = algorithm == "EAGLE" and launch["SGLANG_EXPERIMENTAL_ONLINE_C128_MTP"]
    yield (
        launch[_ONLINE] and not may_be_online,
        _ONLINE,
        f"online c128 compression cannot run with speculation. "
        f"Set {_ONLINE}=0, or drop {_ALGORITHM}.",
    )
    yield (
        launch["--pp-size"] > 1 and launch.role == "decode",
        "--pp-size",
        "a pipelined decode server cannot speculate. Drop --pp-size or the speculation.",
    )


def _formats(launch: Launch, shape: ModelShape, gpu: str | None) -> Iterator[Rule]:
    backend, dtype = launch[_ATTENTION], launch["--kv-cache-dtype"]
    layout = launch.layout(shape, gpu or SM100).options.kv_layout
    yield (
        dtype not in ("auto", "fp8_e4m3"),
        "--kv-cache-dtype",
        f"V4's pools on NVIDIA GPUs hold fp8_e4m3, not {dtype[:40]}. Drop --kv-cache-dtype.",
    )
    yield (
        launch[_COMPRESSED] == "fp4" and not layout.startswith("v41"),
        _COMPRESSED,
        f"fp4 compressed records need a V4.1 KV layout. Set {_LAYOUT}=v41, or unset {_COMPRESSED}.",
    )
    yield (
        backend == "trtllm"
        and (launch.role != "null" or launch.attn_cp > 1 or launch[_LAYOUT].startswith("v41")),
        _ATTENTION,
        f"the trtllm backend serves no PD, CP or V4.1 KV layout. Drop {_ATTENTION}.",
    )
    yield (
        backend == "flashmla_mega" and not shape.kv_source_layers,
        _ATTENTION,
        f"flashmla_mega is for V4.1 alone. Drop {_ATTENTION}.",
    )
    needs_blackwell = (
        (
            launch["--enable-deepseek-v4-fp4-indexer"] and gpu == HOPPER,
            "--enable-deepseek-v4-fp4-indexer",
        ),
        (launch[_LAYOUT].startswith("v41") and gpu not in (None, SM100), _LAYOUT),
        (backend in ("trtllm", "flashmla_mega") and gpu not in (None, SM100), _ATTENTION),
    )
    for is_so, key in needs_blackwell:
        yield is_so, key, f"{key}, as set, needs SM100 GPUs, and these are {gpu}. Drop it."


def _by_generation(launch: Launch, shape: ModelShape) -> Iterator[Rule]:
    replay = "--enable-encoder-swa-bounded-replay"
    if not shape.kv_source_layers:
        yield launch[replay], replay, f"{replay} is for V4.1 alone. Drop it."
        return
    for is_so, key in (
        (launch.speculation == "EAGLE", _ALGORITHM),
        (launch["--pp-size"] > 1, "--pp-size"),
        (launch["--enable-hisparse"], "--enable-hisparse"),
    ):
        yield is_so, key, f"SGLang cannot serve V4.1 with this {key}. Drop it."


def _prefix_cache(launch: Launch, release: str) -> Iterator[Rule]:
    is_decode, plugin = launch.role == "decode", launch.plugin
    has_radix = not (is_decode or launch["--disable-radix-cache"])
    yield (
        launch[_HICACHE] and not has_radix,
        _HICACHE,
        f"a V4 decode cannot offload a prefix cache. Pass {_HICACHE} to prefill alone."
        if is_decode
        else f"{_HICACHE} and --disable-radix-cache exclude each other. Drop one.",
    )
    if is_decode and launch[DECODE_RADIX]:
        is_ours = plugin.enabled and gets_every_feature(release)
        yield (
            not is_ours or DECODE_CACHE in plugin.disabled,
            DECODE_RADIX,
            f"stock SGLang has no cache on a V4 decode. Drop {DECODE_RADIX}, or use ours: "
            f"--enable-dsv4-pools with {DECODE_CACHE} on, on SGLang {FULL_RELEASE}.",
        )
        for flag in ("--enable-hisparse", "--enable-encoder-swa-bounded-replay"):
            yield launch[flag], flag, f"{flag} and {DECODE_RADIX} exclude each other. Drop one."
        yield (
            launch["--disaggregation-transfer-backend"] not in (*BACKENDS, "mooncake_tcp"),
            DECODE_RADIX,
            f"{DECODE_RADIX} needs NIXL or Mooncake for V4. Use one of those, or drop it.",
        )
    yield (
        launch["--enable-hisparse"] and has_radix,
        "--enable-hisparse",
        "HiSparse needs --disable-radix-cache. Add it.",
    )
    has_ours = plugin.enabled and HOST not in plugin.disabled
    is_by_ratio = launch["--hicache-ratio"] and not launch["--hicache-size"]
    yield (
        launch[_HICACHE] and has_radix and not (has_ours or is_by_ratio),
        "--hicache-size" if launch["--hicache-size"] else _HICACHE,
        "stock SGLang sizes V4's host cache by --hicache-ratio alone. Pass that and no "
        "--hicache-size, or use our host tier: --enable-dsv4-pools.",
    )
    cause = why_stock_path(launch.value, release)
    yield (
        launch[_HICACHE] and has_radix and has_ours and cause and launch["--hicache-size"],
        "--hicache-size",
        f"with {cause} the host tier is SGLang's own, which takes no size in GB. "
        "Give --hicache-ratio in its place.",
    )


def _plugin(launch: Launch, release: str) -> Iterator[Rule]:
    checks = launch.plugin.enabled and not {CHECKSUM, PAIRING} & launch.plugin.disabled
    yield (
        launch[KV_CHECKSUM]
        and launch.role != "null"
        and not (checks and gets_every_feature(release)),
        KV_CHECKSUM,
        f"stock SGLang has no KV checksum for V4. Drop {KV_CHECKSUM}, or use ours: "
        f"--enable-dsv4-pools, on SGLang {FULL_RELEASE}.",
    )
    if not launch.plugin.enabled:
        return
    allowed = launch["SGLANG_PLUGINS"]
    yield (
        allowed and "dsv4_pools" not in map(str.strip, allowed.split(",")),
        "SGLANG_PLUGINS",
        "SGLANG_PLUGINS keeps this plugin from loading. Add dsv4_pools to it.",
    )
    yield (
        launch["--use-ray"],
        "--use-ray",
        "SGLang loads no plugins in Ray actors. Drop --use-ray or --enable-dsv4-pools.",
    )
    try:
        refuse_unavailable(launch.plugin, release)
    except ConfigError as error:
        yield True, str(error).split()[0], str(error)


def _without_effect(launch: Launch) -> Iterator[Rule]:
    yield (
        launch["--page-size"] not in (None, LOGICAL_PAGE_TOKENS),
        "--page-size",
        f"SGLang gives V4 pages of {LOGICAL_PAGE_TOKENS} tokens whatever it is told. "
        "Drop --page-size.",
    )
    tuning = sorted(key for key in launch.given if key.startswith("--hicache-"))
    if tuning and not launch[_HICACHE] and launch.role != "decode":
        yield True, tuning[0], f"{tuning[0]} has no effect without {_HICACHE}. Add that."
    ours = [n for option in list(OPTIONS.values())[1:] for n in (option.flag, option.variable)]
    if not launch.plugin.enabled and (idle := [key for key in ours if key in launch.given]):
        yield True, idle[0], f"{idle[0]} has no effect without --enable-dsv4-pools. Add that."
    for key, given in launch.given.items():
        (first, value), (last, final) = given[0], given[-1]
        yield (
            value != final and key.startswith("--") and first.name != last.name,
            key,
            f"{first.name} and {last.name} are one setting, and the second wins. Keep one.",
        )
