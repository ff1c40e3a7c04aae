"""What prefill checks in a decode rank's registration and in each request."""

from collections.abc import Sequence
from typing import Any

from sgl_dsv4_pools.geometry.layout import Entry
from sgl_dsv4_pools.protocol.description import MUST_MATCH
from sgl_dsv4_pools.protocol.messages import Bounds

RING_ENTRIES = ("c4_state", "c4_indexer_state", "c2_state")  # whose rings widen with speculation
# The fields that can give an entry another size, likeliest first.
_CAUSES = {
    "c4_indexer": ("indexer_format",),
    "window": ("kv_layout", "window_page_size"),
    "c4_state": ("state_dtype", "speculation"),
    "c4_indexer_state": ("state_dtype", "speculation"),
    "c128_state": ("online_c128", "state_dtype"),
    "c2_state": ("speculation",),
}


def size_mismatch(
    entries: Sequence[Entry], their_sizes: Sequence[int | None], wider_rings: bool
) -> str | None:
    """`their_sizes` are decode's bytes a page for our entries; None for one that may differ."""
    if len(entries) != len(their_sizes):
        return (
            f"prefill and decode disagree on the number of buffers: {len(entries)} on prefill, "
            f"{len(their_sizes)} on decode. {MUST_MATCH['num_layers'].fix}"
        )
    for entry, size in zip(entries, their_sizes, strict=True):
        widened = (
            wider_rings and entry.name in RING_ENTRIES and size and not size % entry.page_bytes
        )
        if size not in (None, entry.page_bytes) and not widened:
            names = _CAUSES.get(entry.name, ("kv_layout", "compressed_kv_layout"))
            causes = [MUST_MATCH[name] for name in names]
            return (
                f"prefill and decode disagree on {' or '.join(c.label for c in causes)}: "
                f"{entry.name} has {entry.page_bytes:,} B a page on prefill, {size:,} B on decode. "
                + " ".join(cause.fix for cause in causes)
            )
    return None


def draft_mismatch(prefill_sizes: Sequence[int], decode_sizes: Sequence[int]) -> str | None:
    """Each side's bytes a page, for each stage of its draft. A pipeline stage may have none."""
    if not prefill_sizes or list(prefill_sizes) == list(decode_sizes):
        return None
    prefill, decode = (
        f"{len(sizes)} of {max(sizes, default=0):,} B a page"
        for sizes in (prefill_sizes, decode_sizes)
    )
    return (
        f"prefill and decode disagree on the draft's SWA buffers: {prefill} on prefill, {decode} "
        "on decode. Serve the same --model-path and --speculative-draft-model-path on both."
    )


def length_mismatch(prefill_tokens: int | None, decode_tokens: int | None) -> str | None:
    """None stands for a side that does not say."""
    if prefill_tokens is None or decode_tokens is None or prefill_tokens == decode_tokens:
        return None
    return (
        f"the prompt's length is {prefill_tokens:,} tokens on prefill, but {decode_tokens:,} on "
        "decode. Give both the same --context-length and tokenizer, and pools that hold the "
        "prompt, or drop --allow-auto-truncate."
    )


def out_of_bounds(
    side: str, bounds: Bounds, kv: Any, state: Sequence[Any], aux: int | None
) -> str | None:
    """Why these indices would address memory outside `side`'s buffers, if they would."""
    # A pipeline stage may hold none of a component, and then has no bound for it.
    held = [*bounds.state_items, *[None] * len(state)]
    named: list[tuple[str, Any, int | None]] = [
        ("KV page", kv, bounds.kv_pages),
        ("metadata row", None if aux is None else [aux], bounds.aux_rows),
        *(("state page", ids, count) for ids, count in zip(state, held, strict=False)),
    ]
    for what, ids, count in named:
        # As a list: on a few ids, each numpy call costs more than the whole comparison.
        values = ids.tolist() if hasattr(ids, "tolist") else ids
        if not values:
            continue
        lowest, highest = min(values), max(values)
        if lowest < 0 or (count and highest >= count):
            pool = f"its pool of {count:,}" if count else "its pool"
            return f"{side} named {what} {lowest if lowest < 0 else highest:,}, outside {pool}."
    return None


def items_held(lengths: Sequence[int], item_lengths: Sequence[int]) -> int:
    pairs = zip(lengths, item_lengths, strict=False)
    return min((length // item for length, item in pairs if item), default=0)
