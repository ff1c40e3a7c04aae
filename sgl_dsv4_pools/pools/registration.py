"""The buffers that a pool registers for transfer: every KV entry with the same number of pages.

SGLang describes buffers as three parallel lists: addresses, lengths, and bytes a page.
"""

from collections.abc import Sequence

from sgl_dsv4_pools.compat.pools import BufInfos
from sgl_dsv4_pools.geometry.layout import Component, Layout
from sgl_dsv4_pools.geometry.regions import Region, advertised_regions
from sgl_dsv4_pools.geometry.sharding import SHARDED_ENTRIES, PageShard


def as_regions(*infos: Sequence[int]) -> list[Region]:
    return [Region(*fields) for fields in zip(*infos, strict=True)]


def as_buf_infos(regions: Sequence[Region]) -> BufInfos:
    return (
        [region.address for region in regions],
        [region.length_bytes for region in regions],
        [region.item_bytes for region in regions],
    )


def kv_regions(
    layout: Layout, allocated: list[Region], num_pages: int, shard: PageShard
) -> list[Region]:
    """SGLang gives each kind another number of spare rows. Those are not advertised."""
    own_pages = 1 + shard.local(num_pages - 1)
    entries = layout.kv_entries
    counts = [own_pages if entry.name in SHARDED_ENTRIES else num_pages for entry in entries]
    return advertised_regions(entries, allocated, counts)


def state_regions(layout: Layout, component: Component, allocated: BufInfos) -> list[Region]:
    entries = [entry for entry in layout.state_entries if entry.component == component]
    return advertised_regions(entries, as_regions(*allocated))
