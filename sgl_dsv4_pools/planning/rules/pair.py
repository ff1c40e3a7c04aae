"""What a prefill and a decode server would refuse of each other."""

from collections.abc import Iterator, Sequence

from sgl_dsv4_pools.config.features import PAIRING
from sgl_dsv4_pools.config.releases import (
    FULL_RELEASE,
    PAGE_COUNT_FAULT_RELEASE,
    gets_every_feature,
)
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.launchfiles.findings import Finding, Severity
from sgl_dsv4_pools.launchfiles.launch import DEFAULT_CONTEXT_TOKENS, HOPPER, SM100, SM120, Launch
from sgl_dsv4_pools.protocol.description import (
    NO_SHARDS_TAKEN,
    Description,
    mismatches,
    speculates_on_decode_only,
)

_SPECULATION = ("--speculative-algorithm",)
_CP_SHARDS = "SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER"
# The settings behind each field of the handshake. The others follow from the model.
_SETTINGS = {
    "kv_shards": ("--dsv4-pools-shard-kv", "SGLANG_DSV4_POOLS_SHARD_KV"),
    "backend": ("--disaggregation-transfer-backend",),
    "kv_layout": ("SGLANG_DSV4_KV_LAYOUT", "--dsv4-attn-backend"),
    "compressed_kv_layout": ("SGLANG_DSV4_COMPRESSED_KV_LAYOUT",),
    "indexer_format": ("--enable-deepseek-v4-fp4-indexer",),
    "state_dtype": ("SGLANG_DSV4_COMPRESS_STATE_DTYPE",),
    "online_c128": ("SGLANG_OPT_USE_ONLINE_COMPRESS",),
    "window_page_size": ("SGLANG_OPT_SM120_DIRECT_SWA_KV",),
    "speculation": _SPECULATION,
    "ring_rows": _SPECULATION,
}


def pair_findings(
    pair: Sequence[Launch], shapes: Sequence[ModelShape], release: str, gpu: str | None
) -> Iterator[Finding]:
    """Where the GPU is not known, a mismatch on only some kinds of it is a warning."""
    by_gpu = {}
    for kind in [gpu] if gpu else (HOPPER, SM100, SM120):
        described = [
            side.description(shape, kind) for side, shape in zip(pair, shapes, strict=True)
        ]
        by_gpu[kind] = dict(mismatches(*described))
    for field in dict.fromkeys(field for found in by_gpu.values() for field in found):
        kinds = [kind for kind, found in by_gpu.items() if field in found]
        finding = _mismatch(pair, field, by_gpu[kinds[0]][field])
        if len(kinds) < len(by_gpu):
            message = f"on {' or '.join(kinds)} GPUs, {finding.message}"
            finding = finding._replace(severity="warning", message=message)
        yield finding
    has_pairing = [_has_pairing(side, release) for side in pair]
    if pair[0].shards > 1 and not has_pairing[1]:
        yield _mismatch(pair, "kv_shards", NO_SHARDS_TAKEN)
    yield from _topology(*pair)
    yield from _context_lengths(pair)
    yield from _decode_only_speculation(pair, described, has_pairing, release)
    prefill, decode = pair
    if prefill.attn_cp > 1 and prefill[_CP_SHARDS] and not (all(has_pairing) or decode[_CP_SHARDS]):
        message = (
            f"prefill's CP ranks each send a share, and decode will ask only the first. "
            f"Set {_CP_SHARDS}=1 on decode too, or pass --enable-dsv4-pools to both."
        )
        yield Finding("error", prefill.place_of(_CP_SHARDS), message)
    stock = [side for side in pair if not side.plugin.enabled]
    if faults := list(_page_count_fault(stock, release)):
        yield from faults
    elif len(stock) == 1:
        message = (
            f"only one side has the plugin, so the handshake cannot check all of {stock[0].role}'s "
            "layout. Pass --enable-dsv4-pools to both."
        )
        yield Finding("note", stock[0].place, message)


def live_pair_findings(
    pair: Sequence[Launch],
    described: Sequence[Description],
    has_pairing: Sequence[bool],
    release: str,
) -> Iterator[Finding]:
    yield from (_mismatch(pair, *found) for found in mismatches(*described))
    yield from _topology(*pair)
    yield from _context_lengths(pair)
    if not all(has_pairing):
        yield from _decode_only_speculation(pair, described, has_pairing, release)
        # Such a server does not say whether it has the plugin.
        yield from (f._replace(severity="warning") for f in _page_count_fault(pair, release))


def _page_count_fault(stock: Sequence[Launch], release: str) -> Iterator[Finding]:
    if stock and release == PAGE_COUNT_FAULT_RELEASE and stock[0].backend == "nixl":
        message = (
            f"over NIXL, stock SGLang {release} registers V4's buffers with differing page counts, "
            "and the first request hangs. Pass --enable-dsv4-pools to both, or upgrade."
        )
        yield Finding("error", stock[0].place_of(*_SETTINGS["backend"]), message)


def _has_pairing(launch: Launch, release: str) -> bool:
    plugin = launch.plugin
    return plugin.enabled and gets_every_feature(release) and PAIRING not in plugin.disabled


def _mismatch(pair: Sequence[Launch], field: str, message: str) -> Finding:
    """Points at a side that departs from the default, and names the other's place too."""
    keys = _SETTINGS.get(field, ("--model-path",))
    first, second = sorted(
        pair, key=lambda side: not any(k in side.given and side[k] for k in keys)
    )
    if second.place_of(*keys) != second.place:
        message += f" (On {second.role}: {second.place_of(*keys)})"
    return Finding("error", first.place_of(*keys), message)


def _topology(prefill: Launch, decode: Launch) -> Iterator[Finding]:
    stages, widths = decode["--pp-size"], sorted((prefill.attn_tp, decode.attn_tp))
    if stages not in (1, prefill["--pp-size"]):
        message = (
            f"decode has {stages} pipeline stages and prefill {prefill['--pp-size']}. "
            "Give decode as many as prefill, or one."
        )
        yield Finding("error", decode.place_of("--pp-size"), message)
    if decode.attn_cp > 1:
        place = decode.place_of("--enable-prefill-cp", "--attn-cp-size")
        yield Finding("error", place, "decode cannot be context-parallel. Keep CP to prefill.")
    if widths[1] % widths[0]:
        message = (
            f"attention TP is {prefill.attn_tp} on prefill and {decode.attn_tp} on decode, so "
            "some ranks have no partner. Make one a multiple of the other."
        )
        yield Finding("error", decode.place_of("--tp-size"), message)


def _context_lengths(pair: Sequence[Launch]) -> Iterator[Finding]:
    lengths = [side.context_tokens or DEFAULT_CONTEXT_TOKENS for side in pair]
    if lengths[0] != lengths[1]:
        shorter, longer = pair if lengths[0] < lengths[1] else pair[::-1]
        message = (
            f"the context length is {lengths[0]:,} on prefill and {lengths[1]:,} on decode, so "
            f"{longer.role} accepts prompts that {shorter.role} refuses, and may wait for them. "
            "Give both the same --context-length."
        )
        # Decode's refusal reaches the client at once, and prefill's may not.
        severity: Severity = "warning" if shorter is pair[0] else "note"
        yield Finding(severity, shorter.place_of("--context-length"), message)


def _decode_only_speculation(
    pair: Sequence[Launch], described: Sequence[Description], has: Sequence[bool], release: str
) -> Iterator[Finding]:
    if speculates_on_decode_only(*described):
        message = "decode speculates and prefill does not, so both sides need the plugin"
        place = pair[1].place_of(*_SPECULATION)
        if gets_every_feature(release):
            fix = ", which they have." if all(has) else ". Pass --enable-dsv4-pools to both."
            yield Finding("note", place, message + fix)
        else:
            fix = f" and SGLang {FULL_RELEASE}. Upgrade, or speculate on both."
            yield Finding("warning", place, message + fix)
