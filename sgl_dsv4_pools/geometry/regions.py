"""The memory that a server advertises to its peers, checked before it is."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from sgl_dsv4_pools.geometry.layout import Entry


class RegistrationError(RuntimeError):
    """The pools are not what the layout says, so a peer's writes could not be trusted."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"dsv4-pools: {cause}. Start without --enable-dsv4-pools, and report this message."
        )


class Region(NamedTuple):
    address: int
    length_bytes: int
    item_bytes: int


def advertised_regions(
    entries: Sequence[Entry],
    allocations: Sequence[Region],
    num_items: int | Sequence[int] | None = None,
) -> list[Region]:
    """The first `num_items` items of each entry's allocation, or all of its whole items."""
    if len(entries) != len(allocations):
        raise RegistrationError(
            f"the layout has {len(entries)} entries where the pools hold {len(allocations)}"
        )
    regions = []
    counts = num_items if isinstance(num_items, Sequence) else [num_items] * len(entries)
    for entry, allocation, wanted in zip(entries, allocations, counts, strict=True):
        label = f"{entry.name} of layer {entry.layer}"
        if allocation.item_bytes != entry.page_bytes:
            raise RegistrationError(
                f"{label} has {allocation.item_bytes:,} B a page where the layout "
                f"says {entry.page_bytes:,} B"
            )
        held = allocation.length_bytes // entry.page_bytes
        count = held if wanted is None else wanted
        if count > held:
            raise RegistrationError(f"{label} holds {held} pages where {count} are addressed")
        regions.append(allocation._replace(length_bytes=count * entry.page_bytes))
    return regions


def require_disjoint(regions: Iterable[Region]) -> None:
    for first, second in pairwise(sorted(region for region in regions if region.length_bytes)):
        if first.address + first.length_bytes > second.address:
            raise RegistrationError(
                f"the buffers at {first.address:#x} ({first.length_bytes:,} B) "
                f"and {second.address:#x} overlap"
            )
