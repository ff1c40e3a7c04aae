"""Prefill's sending, as SGLang's managers see it: staging, a link to each peer, and timing."""

import threading
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from types import SimpleNamespace
from typing import NamedTuple, cast

import numpy as np
from sglang.srt.disaggregation.base.conn import KVPoll

from sgl_dsv4_pools.compat.connectors import (
    ChunkQueue,
    Key,
    KVManager,
    PageIds,
    PeerBuffers,
    TransferKVChunk,
)
from sgl_dsv4_pools.config.features import MAPPED
from sgl_dsv4_pools.geometry.sharding import SHARDED_ENTRIES, PageShard
from sgl_dsv4_pools.kernels.gather import ALIGNMENT_BYTES
from sgl_dsv4_pools.pd.failure_detector import Probes, is_open
from sgl_dsv4_pools.pd.options import (
    Options,
    bounds_of,
    device_of,
    kv_regions_of,
    reachable_memory,
    regions_of,
)
from sgl_dsv4_pools.pd.prefill.handshake import DecodePeers
from sgl_dsv4_pools.pd.transfer.copier import copier_for
from sgl_dsv4_pools.pd.transfer.costs import LinkCosts
from sgl_dsv4_pools.pd.transfer.metrics import HandoffMetrics
from sgl_dsv4_pools.pd.transfer.p2p import MappedPools
from sgl_dsv4_pools.pd.transfer.pipeline import Link, PageGroup, Pipeline, TransferBatch
from sgl_dsv4_pools.pd.transfer.plan import CostModel, Entries, PagePairs
from sgl_dsv4_pools.pd.transfer.staging import Staging
from sgl_dsv4_pools.protocol.causes import Cause
from sgl_dsv4_pools.protocol.messages import Address

_ANY_PAGE = 1 << 31


class EntryMatch(NamedTuple):
    """For each of our entries, the peer's, and the bytes a page that both have."""

    their_keys: Sequence[Key]
    page_bytes: Sequence[int]


class _LastChunk(NamedTuple):
    queued_at: float
    concluded: threading.Event


class _CurrentChunk(threading.local):
    """A transfer thread's chunk, and what it has yet to send of that, by peer."""

    chunk: TransferKVChunk

    def __init__(self) -> None:
        self.batches: dict[str, TransferBatch] = {}


class KVSender:
    def __init__(
        self, prefill: KVManager, options: Options, decodes: DecodePeers, probes: Probes
    ) -> None:
        self._prefill, self._options, self._decodes = prefill, options, decodes
        self._probes = probes
        # By peer, then by our first entry.
        self._links: dict[str, dict[Key, tuple[PeerBuffers, Link | None]]] = {}
        self._last_chunks: dict[int, _LastChunk] = {}  # by room
        self._steered: dict[int, Pipeline] = {}  # by room
        self.current = _CurrentChunk()
        self.mapped: MappedPools | None = None

    def start(self, first_costs: CostModel) -> None:
        self.first_costs = first_costs
        bounds, args = bounds_of(self._prefill.kv_args), self._prefill.kv_args
        gathers = self._options.staging_bytes and bounds.kv_pages
        staging = self._make_staging() if gathers else None
        if MAPPED in self._options.features:
            most_pages = 2 * (bounds.kv_pages or 1) + sum(bounds.state_items)
            copiers = [
                copier_for(device_of(args), most_pages) for _ in self._prefill.transfer_queues
            ]
            self.mapped = MappedPools(device_of(args), copiers, self._options.maps_fabric)
        self.pipeline = Pipeline(HandoffMetrics(self._options.metric_labels), staging)

    def link(
        self, peer: str, our_keys: Sequence[Key], match: Callable[[], EntryMatch | None]
    ) -> Link | None:
        """The link for the entries `our_keys`; None where only SGLang's own path will do."""
        if peer not in self._links:
            self._decodes.note_present(self._address_of(peer))
        imported, links = self._prefill._peers[peer], self._links.setdefault(peer, {})
        known, link = links.get(our_keys[0], (None, None))
        if known is not imported:  # a peer that registers again has new addresses
            matched = match()
            link = self._make_link(peer, imported, our_keys, matched) if matched else None
            links[our_keys[0]] = (imported, link)
        return link

    def kv_parts(
        self,
        peer: str,
        match: Callable[[], EntryMatch | None],
        source: PageIds,
        target: PageIds,
        target_pages: int | None = None,
    ) -> list[PageGroup] | None:
        """None where only SGLang's own path will do."""
        keys = self._prefill._local_keys.kv
        if not self.is_split(peer):
            link = self.link(peer, keys, match)
            return link and [
                PageGroup(link, checked_pages(link, source, target, target_pages), True)
            ]
        theirs, parts = self._decodes.shard_of(self._address_of(peer)), []
        both = split_pages(source.tolist(), target.tolist(), self._options.shard, theirs)
        for places, pages in zip(self._entry_groups, both, strict=True):
            if places:
                link = self.link(peer, [keys[at] for at in places], partial(_some, match, places))
                if link is None:
                    raise ValueError("SGLang's own path cannot send to or from sharded KV")
                source, target = map(np.array, pages)
                parts.append(PageGroup(link, checked_pages(link, source, target), True))
        return parts

    def is_split(self, peer: str) -> bool:
        return self._options.shard.world * self._decodes.shard_of(self._address_of(peer)).world > 1

    @cached_property
    def _entry_groups(self) -> tuple[list[int], list[int]]:
        """The places of the KV entries that shards split, and of the others."""
        entries = enumerate(self._options.layout.kv_entries)
        split = [at for at, entry in entries if entry.name in SHARDED_ENTRIES]
        return split, [at for at in range(len(self._prefill._local_keys.kv)) if at not in split]

    def steer(self, room: int, path: str) -> list[str]:
        """Send a canary's last chunk by `path`. The list gets the paths that it really takes."""
        taken: list[str] = []

        def note(bytes_by_path: Mapping[str, int]) -> None:
            taken.extend(path for path, size in bytes_by_path.items() if size)

        self._steered[room] = self.pipeline._replace(path=path, on_sent=note)
        return taken

    def watched(self, queue: ChunkQueue) -> ChunkQueue:
        """A transfer thread's queue. SGLang does not tell its sends which chunk they are of."""

        def get() -> TransferKVChunk:
            self.current.batches.clear()  # a failed chunk may leave some
            self.current.chunk = chunk = queue.get()
            return chunk

        return cast(ChunkQueue, SimpleNamespace(get=get, put=queue.put))

    def batch_for(self, peer: str, link: Link) -> TransferBatch:
        return self.current.batches.setdefault(peer, TransferBatch(link.transport))

    def send_batch(self, peer: str) -> Sequence[object]:
        """All that this thread has collected for `peer`. Returns the unfinished handles."""
        chunk, batch = self.current.chunk, self.current.batches.pop(peer, None)
        steered = chunk.is_last_chunk and self._steered.get(chunk.room)
        return (steered or self.pipeline).send(batch) if batch else []

    def is_wanted(self) -> bool:
        """Whether the request of this thread's chunk has neither failed nor been aborted."""
        status = self._prefill.request_status.get(self.current.chunk.room)
        return status not in (None, KVPoll.Failed)

    def start_clock(self, room: int) -> None:
        self._last_chunks[room] = _LastChunk(time.perf_counter(), threading.Event())

    def await_conclusion(self, room: int, timeout_s: float) -> None:
        """Until decode has been told of the room's last chunk, if that is on its way."""
        chunk, prefill = self._last_chunks.get(room), self._prefill
        # A rank that sends to no decode rank never concludes.
        if chunk and is_open(prefill, room) and prefill._room_notify_targets(room):
            chunk.concluded.wait(timeout_s)

    def time_conclusion(self, room: int, conclude: Callable[[], int | None]) -> int | None:
        chunk = self._last_chunks.get(room)
        try:
            status = conclude()
        finally:
            self.forget(room)
        if chunk and status == KVPoll.Success:
            self.pipeline.metrics.observe_handoff(time.perf_counter() - chunk.queued_at)
        return status

    def forget(self, room: int) -> None:
        self._steered.pop(room, None)
        if chunk := self._last_chunks.pop(room, None):
            chunk.concluded.set()

    def check(self) -> None:
        """Learn each link's costs, and drop what peers that left had."""
        if self.mapped:
            self.mapped.drop_exited(self._probes, self._decodes.is_present)
        for peer, links in list(self._links.items()):
            if not self._decodes.is_present(self._address_of(peer)):
                del self._links[peer]
            for _, link in list(links.values()):
                if link:
                    link.costs.refit()

    def _address_of(self, peer: str) -> Address:
        info = self._prefill.decode_kv_args_table[peer]
        return info.endpoint, info.dst_port

    def _make_staging(self) -> Staging:
        args, size = self._prefill.kv_args, self._options.staging_bytes
        with reachable_memory():
            staging = Staging(kv_regions_of(args), size, device_of(args))
        self._prefill._register_staging_memory(staging.address, size)
        return staging

    def _make_link(
        self, peer: str, buffers: PeerBuffers, keys: Sequence[Key], match: EntryMatch
    ) -> Link:
        prefill, args = self._prefill, self._prefill.kv_args
        addresses = dict(prefill._local_keys.pair(args.kv_data_ptrs, [], args.state_data_ptrs))
        sources = [addresses[key] for key in keys]
        targets = [buffers.remote.bases[key] for key in match.their_keys]
        entries = Entries(*(array("q", x) for x in (sources, targets, match.page_bytes)))
        held = min(r.length_bytes // r.item_bytes for r in regions_of(args) if r.address in sources)
        transport = prefill.transport.to_peer(buffers.remote)  # type: ignore[attr-defined]
        devices, address = transport.devices(keys[0], match.their_keys[0]), self._address_of(peer)
        offer = self._decodes.offer_of(address)
        # DSpark's state has a mark of 8 bytes for each request, which only the transport can copy.
        mapped = None if any(size % ALIGNMENT_BYTES for size in match.page_bytes) else self.mapped
        mapping = mapped.mapping(address, offer, entries) if mapped and offer else None
        staging = self.pipeline.staging if keys[0] in prefill._local_keys.kv else None
        table = staging.copier.table(sources, match.page_bytes) if staging else None
        return Link(transport, entries, LinkCosts(self.first_costs), held, devices, mapping, table)


def _some(match: Callable[[], EntryMatch | None], places: Sequence[int]) -> EntryMatch | None:
    if (matched := match()) is None:
        return None
    keys, sizes = matched
    return EntryMatch([keys[at] for at in places], [sizes[at] for at in places])


def checked_pages(
    link: Link, source: PageIds, target: PageIds, target_pages: int | None = None
) -> PagePairs:
    """An id out of range would fault the GPU or land in a neighbouring entry."""
    pages = PagePairs(source.tolist(), target.tolist())
    if len(source) != len(target) or len(source) > link.held_pages:
        raise ValueError(
            f"prefill sends {len(source)} of its {link.held_pages} pages "
            f"where decode expects {len(target)}"
        )
    for side, ids, held in (
        ("prefill", pages.source, link.held_pages),
        ("decode", pages.target, target_pages or _ANY_PAGE),
    ):
        if ids and not (min(ids) >= 0 and max(ids) < held):
            text = f"{side} page ids {min(ids)} to {max(ids)} lie outside its pool"
            raise ValueError(Cause.BAD_PAGES.reason(text))
    return pages


def split_pages(
    source: list[int], target: list[int], ours: PageShard, theirs: PageShard
) -> tuple[PagePairs, PagePairs]:
    """For the entries that are split, and for the others.

    SGLang's sender has kept this rank's pages in `source`, and divided their ids by the ranks.
    """
    source = [page * ours.world + ours.rank for page in source]
    wanted = [pair for pair in zip(source, target, strict=True) if theirs.owns(pair[1])]
    split = PagePairs([ours.local(a) for a, _ in wanted], [theirs.local(b) for _, b in wanted])
    return split, PagePairs(source, target)
