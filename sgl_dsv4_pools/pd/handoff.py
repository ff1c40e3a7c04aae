"""Prefill's sending, as SGLang's managers see it: staging, a link to each peer, and timing."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.transport.base import Copy
from sglang.srt.mem_cache.utils import maybe_init_custom_mem_pool
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.compat.connectors import Handle, Key, KVManager, PageIds, PeerBuffers, Transport
from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.pd.admit_on_prefill import DecodePeers
from sgl_dsv4_pools.pd.options import Options, bounds_of
from sgl_dsv4_pools.pd.send.metrics import HandoffMetrics
from sgl_dsv4_pools.pd.send.pipeline import Progress, Sender
from sgl_dsv4_pools.pd.send.plan import CostModel, Entries, Ints, PagePairs, Writes
from sgl_dsv4_pools.pd.send.staging import CudaStaging, Staging
from sgl_dsv4_pools.protocol.canary import DIRECT, GATHERED
from sgl_dsv4_pools.protocol.messages import Address

_ANY_PAGE = 1 << 31


class EntryMatch(NamedTuple):
    """For each of our entries, the peer's, and the bytes a page that both have."""

    their_keys: Sequence[Key]
    page_bytes: Sequence[int]


class TransportLink(NamedTuple):
    """Each side's entries are addressed from the lowest of them.

    Transports spend microseconds of Python on each `Copy`, and a `Copy` names one buffer
    a side. They only add its offsets to that buffer's address, so offsets from the
    lowest entry let one `Copy` carry the writes of all entries.
    """

    transport: Transport
    remote: object
    entries: Entries
    source: Key
    staging: Key
    target: Key

    def copy(self, writes: Writes, staged: bool = False) -> Copy:
        source = self.staging if staged else self.source
        return Copy(src=source, dst=self.target, ranges=writes.view(np.uint64))

    def post(self, writes: Writes, staged: bool) -> list[Handle]:
        return self.transport.write_all(self.remote, [self.copy(writes, staged)])

    def has_ended(self, handle: Handle) -> bool:
        return self.transport.has_ended(handle)  # type: ignore[attr-defined]

    def progress(self, handle: Handle) -> Progress:
        return Progress[self.transport.status(handle).status.name]


class Handoff:
    def __init__(self, prefill: KVManager, options: Options, decodes: DecodePeers) -> None:
        self._prefill, self._options, self._decodes = prefill, options, decodes
        # By peer, then by our first entry.
        self._links: dict[str, dict[Key, tuple[PeerBuffers, TransportLink | None]]] = {}
        self._last_chunk_queued: dict[int, float] = {}
        self._staging_key: Key = None
        self._steered: dict[int, tuple[int, Sender]] = {}  # by room: its last page, and its sender

    def start(self, cost: CostModel) -> None:
        self._num_pages = bounds_of(self._prefill.kv_args).kv_pages or 0
        staging = self._make_staging() if self._options.staging_bytes and self._num_pages else None
        self.sender = Sender(cost, HandoffMetrics(self._options.metric_labels), staging)

    def link(
        self, peer: str, our_keys: Sequence[Key], match: Callable[[], EntryMatch | None]
    ) -> TransportLink | None:
        """The link for the entries `our_keys`; None where only SGLang's own path will do."""
        if peer not in self._links:
            self._decodes.note_present(self._address_of(peer))
        imported, links = self._prefill._peers[peer], self._links.setdefault(peer, {})
        known, link = links.get(our_keys[0], (None, None))
        if known is not imported:  # a peer that registers again has new addresses
            matched = match()
            link = self._make_link(imported, our_keys, matched) if matched else None
            links[our_keys[0]] = (imported, link)
        return link

    def checked_pages(
        self, source: PageIds, target: PageIds, target_pages: int | None
    ) -> PagePairs:
        """An id out of range would fault the GPU or land in a neighbouring entry."""
        pages = PagePairs(np.asarray(source, np.int64), np.asarray(target, np.int64))
        if len(pages.source) != len(pages.target) or len(pages.source) > self._num_pages:
            raise ValueError(
                f"prefill sends {len(pages.source)} of its {self._num_pages} pages "
                f"where decode expects {len(pages.target)}"
            )
        for side, ids, held in (
            ("prefill", pages.source, self._num_pages),
            ("decode", pages.target, target_pages or _ANY_PAGE),
        ):
            if ids.view(np.uint64).max(initial=0) >= held:  # a negative id reads as a huge one
                raise ValueError(f"{side} page ids {ids.min()} to {ids.max()} lie outside its pool")
        return pages

    def steer(self, room: int, last_page: int, path: str) -> list[str]:
        """Send a canary's last chunk by `path`. The list gets the paths that it really takes."""
        taken: list[str] = []

        def note(direct: int, gathered: int) -> None:
            taken.extend([DIRECT] * bool(direct) + [GATHERED] * bool(gathered))

        self._steered[room] = (
            last_page,
            self.sender._replace(gathers=path == GATHERED, on_sent=note),
        )
        return taken

    def sender_of(self, source: PageIds) -> Sender:
        """SGLang does not tell its KV sends their room, but a request's last page is its own."""
        steered = (s for page, s in list(self._steered.values()) if page in source[-1:])
        return next(steered, self.sender)

    def start_clock(self, room: int) -> None:
        self._last_chunk_queued[room] = time.perf_counter()

    def time_conclusion(self, room: int, conclude: Callable[[], int | None]) -> int | None:
        self._steered.pop(room, None)
        queued, status = self._last_chunk_queued.pop(room, None), conclude()
        if queued is not None and status == KVPoll.Success:
            self.sender.metrics.observe_handoff(time.perf_counter() - queued)
        return status

    def forget(self, room: int) -> None:
        self._last_chunk_queued.pop(room, None)
        self._steered.pop(room, None)

    def check(self) -> None:
        """Take back the slots whose writes have ended, and drop the links of peers that left."""
        if self.sender.staging:
            self.sender.staging.slots.review()
        for peer in list(self._links):
            if not self._decodes.is_present(self._address_of(peer)):
                del self._links[peer]

    def _address_of(self, peer: str) -> Address:
        info = self._prefill.decode_kv_args_table[peer]
        return info.endpoint, info.dst_port

    def _make_staging(self) -> Staging:
        args, size = self._prefill.kv_args, self._options.staging_bytes
        regions = list(map(Region, args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens))
        staging: Staging
        if get_device().device == "cuda":
            # Mooncake's NVLink transport reaches only memory from its own allocator.
            _, self._pool, _ = maybe_init_custom_mem_pool("cuda")
            with torch.cuda.use_mem_pool(self._pool) if self._pool else nullcontext():
                staging = CudaStaging(regions, size, torch.device("cuda", args.gpu_id))
        else:
            staging = Staging(regions, size, torch.device("cpu"))
        address = staging.buffer.data_ptr()
        self._prefill._register_staging_memory(address, size)
        self._staging_key = self._prefill._staging_keys[address]
        return staging

    def _make_link(
        self, peer: PeerBuffers, keys: Sequence[Key], match: EntryMatch
    ) -> TransportLink:
        prefill, args = self._prefill, self._prefill.kv_args
        addresses = dict(prefill._local_keys.pair(args.kv_data_ptrs, [], args.state_data_ptrs))
        source, ours = _from_lowest(keys, addresses)
        target, theirs = _from_lowest(match.their_keys, peer.remote.bases)
        entries = Entries(ours, theirs, np.array(match.page_bytes, np.int64))
        return TransportLink(
            prefill.transport, peer.remote, entries, source, self._staging_key, target
        )


def _from_lowest(keys: Sequence[Key], addresses: Mapping[Key, int]) -> tuple[Key, Ints]:
    lowest = min(keys, key=addresses.__getitem__)
    return lowest, np.array([addresses[key] - addresses[lowest] for key in keys], np.int64)
