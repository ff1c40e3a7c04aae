"""What our NIXL and Mooncake managers share: set-up, links to peers, and timing."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVManager
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.mem_cache.utils import maybe_init_custom_mem_pool
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.geometry.regions import Region
from sgl_dsv4_pools.transfer.handoff import Handoff
from sgl_dsv4_pools.transfer.link import Buffers, Link
from sgl_dsv4_pools.transfer.metrics import HandoffMetrics
from sgl_dsv4_pools.transfer.plan import CostModel, Pages
from sgl_dsv4_pools.transfer.staging import CudaStaging, Staging

_ANY_PAGE = 1 << 31


class Pairing(NamedTuple):
    """For each of our entries, the peer's, and the bytes a page that both have."""

    their_keys: Sequence[Any]
    page_bytes: Sequence[int]


@dataclass(frozen=True)
class HandoffOptions:
    staging_bytes: int  # 0 turns the gather off
    metric_labels: Mapping[str, str]


class HandoffManager(CommonKVManager):
    """Goes before a backend's stock manager among the bases. Decode stays as it is."""

    options: ClassVar[HandoffOptions]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._links: dict[tuple[str, Any], tuple[Any, Link | None]] = {}
        self._last_chunk_queued: dict[int, float] = {}
        super().__init__(*args, **kwargs)
        if self.disaggregation_mode == DisaggregationMode.PREFILL:
            self.handoff = self._build_handoff()

    def add_transfer_request(
        self, room: int, pages: Any, span: slice, is_last_chunk: bool, *args: Any, **kwargs: Any
    ) -> None:
        if is_last_chunk:
            self._last_chunk_queued[room] = time.perf_counter()
        super().add_transfer_request(room, pages, span, is_last_chunk, *args, **kwargs)

    def conclude_transfer(self, *, bootstrap_room: int, **kwargs: Any) -> Any:
        queued = self._last_chunk_queued.pop(bootstrap_room, None)
        status = super().conclude_transfer(bootstrap_room=bootstrap_room, **kwargs)
        if queued is not None and status == KVPoll.Success:
            self.handoff.metrics.observe_handoff(time.perf_counter() - queued)
        return status

    def _forget_sends(self, bootstrap_room: int) -> None:
        self._last_chunk_queued.pop(bootstrap_room, None)
        super()._forget_sends(bootstrap_room)

    def _cost_model(self, on_gpu: bool) -> CostModel:
        raise NotImplementedError

    def _build_handoff(self) -> Handoff:
        args, size = self.kv_args, self.options.staging_bytes
        fields = zip(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens, strict=True)
        regions = [Region(*region) for region in fields]
        self._num_pages = min((r.length_bytes // r.item_bytes for r in regions), default=0)
        on_gpu = get_device().device == "cuda"
        metrics = HandoffMetrics(self.options.metric_labels)
        handoff = Handoff(self.transport, self._cost_model(on_gpu), metrics)
        if not size or not regions:
            return handoff
        staging: Staging
        if on_gpu:
            # Mooncake's NVLink transport reaches only memory from its own allocator.
            _, self._staging_pool, _ = maybe_init_custom_mem_pool("cuda")
            with (
                torch.cuda.use_mem_pool(self._staging_pool) if self._staging_pool else nullcontext()
            ):
                staging = CudaStaging(regions, size, torch.device("cuda", args.gpu_id))
        else:
            staging = Staging(regions, size, torch.device("cpu"))
        address = staging.buffer.data_ptr()
        self._register_staging_memory(address, size)
        return handoff._replace(staging=staging, staging_key=self._staging_keys[address])

    def _link(
        self, peer: str, our_keys: Sequence[Any], pair: Callable[[], Pairing | None]
    ) -> Link | None:
        """The link for the entries `our_keys`; None where only SGLang's own path will do."""
        imported = self._peers[peer]
        known, link = self._links.get((peer, our_keys[0]), (None, None))
        if known is not imported:  # a peer that registers again has new addresses
            link, pairing = None, pair()
            if pairing:
                args = self.kv_args
                addresses = dict(self._local_keys.pair(args.kv_data_ptrs, [], args.state_data_ptrs))
                source = Buffers(our_keys, addresses)
                target = Buffers(pairing.their_keys, imported.remote.bases)
                link = Link(imported.remote, source, target, pairing.page_bytes)
            self._links[peer, our_keys[0]] = (imported, link)
        return link

    def _checked_pages(self, source: Any, target: Any, target_pages: int | None) -> Pages:
        """An id out of range would fault the GPU or land in a neighbouring entry."""
        pages = Pages(np.asarray(source, np.int64), np.asarray(target, np.int64))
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
