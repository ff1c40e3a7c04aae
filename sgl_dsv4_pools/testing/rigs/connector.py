"""One rank of prefill or decode, reduced to its pools and its connector."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt.disaggregation import utils as pd
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.runtime_context import get_spec

from sgl_dsv4_pools.compat.api_check import apply_hook
from sgl_dsv4_pools.compat.connectors import CommonKVBootstrapServer
from sgl_dsv4_pools.config.features import HANDOFF, MAPPED, PAIRING
from sgl_dsv4_pools.geometry.layout import Entry
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.pd.bootstrap import add_routes
from sgl_dsv4_pools.pd.connectors import manager_class
from sgl_dsv4_pools.pd.hooks import hooks_of
from sgl_dsv4_pools.pd.options import Options, describe, kv_regions_of, state_regions_of
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool, layout_of
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.rigs.contents import PageContents
from sgl_dsv4_pools.testing.rigs.process_object import PeerSpec, Request
from sgl_dsv4_pools.testing.weightless.setup import DSPARK_STAGES

POLL_TIMEOUT_S = 120


class Endpoint:
    role: str

    def __init__(self, spec: PeerSpec) -> None:
        self.spec = spec
        flags = [
            f"--disaggregation-mode={self.role}",
            f"--disaggregation-transfer-backend={spec.backend}",
            f"--disaggregation-bootstrap-port={spec.port}",
            *spec.flags,
        ]
        server_args = runtime.publish_settings(spec.device, flags, spec.rank)
        if spec.plugin:
            for hook in (*hooks_of(HANDOFF), *hooks_of(PAIRING)):
                apply_hook(*hook)
        if spec.backend == "mooncake":
            from sglang.srt.distributed.device_communicators import mooncake_transfer_engine

            mooncake_transfer_engine.init_mooncake_transfer_engine("127.0.0.1", 0, spec.rdma_device)
        self._build_buffers()
        if self.role == "prefill" and spec.rank == 0:
            if spec.plugin:
                apply_hook(CommonKVBootstrapServer._setup_routes, "AFTER", add_routes)
            self.bootstrap = self.stock_class("BOOTSTRAP_SERVER")("127.0.0.1", spec.port)
        mode = pd.DisaggregationMode(self.role)
        self.manager = self._manager_class()(self.buffers, mode, server_args, True)
        if spec.custom_pool:
            # Not "NVLINK", whose metadata lies on the host: CUDA IPC cannot register that.
            self.manager.enable_custom_mem_pool, self.manager.custom_mem_pool_type = True, "BAREX"
        self.in_flight: dict[int, Any] = {}

    def stock_class(self, kind: str) -> Any:
        return pd.get_kv_class(pd.TransferBackend(self.spec.backend), pd.KVClassType[kind])

    def state_indices(self, request: Request) -> list[Any]:
        """One SWA page, and for a prompt that ends inside a c128 block, that block."""
        return [
            np.array([request.slot], np.int32)
            if kind.name in ("SWA", "REQUEST_ROW")
            else self.pool.request_state_transfer_indices(request.slot, request.last_page_tokens)
            for kind in self.buffers.state_types
        ]

    def wait(self, room: int) -> tuple[float, str | None]:
        """When the room's transfer ended, and why it failed if it did."""
        party = self.in_flight.pop(room)
        status = poll_until(party.poll, KVPoll.Success)
        ended = time.perf_counter()  # one clock for all processes on a machine
        if status == KVPoll.Success:
            party.clear()
            return ended, None
        try:
            party.failure_exception()
        except Exception as error:
            return ended, str(error)
        return ended, "failed"

    def synchronize(self) -> None:
        if self.spec.device == "cuda":
            torch.cuda.synchronize()

    def _manager_class(self) -> Any:
        spec = self.spec
        if not spec.plugin:
            return self.stock_class("MANAGER")
        manager = manager_class(spec.backend)
        manager.options = Options(
            features=(HANDOFF, PAIRING, MAPPED) if spec.mapped else (HANDOFF, PAIRING),
            layout=self.pool.layout,
            description=describe(self.pool, spec.backend),
            staging_bytes=spec.staging_mb << 20,
            metric_labels={"rank": "0"},
            on_dead_thread=partial(os._exit, 1),
        )
        return manager

    def _pool_class(self) -> Any:
        return TokenToKVPool if self.spec.plugin else DeepSeekV4TokenToKVPool

    def _build_buffers(self) -> None:
        spec = self.spec
        tokens = (spec.num_pages - 1) * LOGICAL_PAGE_TOKENS
        pool_class = self._pool_class()
        stage = spec.layers or range(len(spec.shape.ratios))
        kv_layout = spec.variables.get("SGLANG_DSV4_KV_LAYOUT", "v4")  # SGLang's pick needs SM100
        compressed = spec.variables.get("SGLANG_DSV4_COMPRESSED_KV_LAYOUT")
        self.pool = runtime.build_pool(
            pool_class,
            spec.shape,
            tokens,
            spec.device,
            start_layer=stage[0],
            end_layer=stage.stop,
            kv_layout=kv_layout,
            compressed_kv_layout=compressed,
        )
        layout = layout_of(self.pool)
        self.draft_pool, is_dspark = None, get_spec().speculative_algorithm == "DSPARK"
        if layout.options.draft_tokens:
            stages = ModelShape((0,) * (DSPARK_STAGES if is_dspark else 1))
            self.draft_pool = runtime.build_pool(
                pool_class, stages, 0, spec.device, is_draft_worker=True
            )
        self.metadata = pd.MetadataBuffers(runtime.NUM_SLOTS + 1, 16, torch.float32, 0)
        self.buffers = args = runtime.describe_buffers(self.pool, self.draft_pool, self.metadata)

        device = torch.device(spec.device)
        self.kv = PageContents(layout.kv_entries, kv_regions_of(args), device)
        by_component = [
            entries
            for component in ("window", "request")
            if (entries := [e for e in layout.state_entries if e.component == component])
        ]
        if self.draft_pool:
            layers = range(stage.stop, stage.stop + len(self.draft_pool.compression_ratios))
            by_component.append([Entry("draft_window", layer, 0, "draft") for layer in layers])
            if is_dspark:
                by_component.append([Entry("draft_valid_from", stage.stop, 0, "draft")])
        self.state = [
            PageContents(entries, regions, device)
            for entries, regions in zip(by_component, state_regions_of(args), strict=True)
        ]


class Prefill(Endpoint):
    role = "prefill"

    def __init__(self, spec: PeerSpec) -> None:
        super().__init__(spec)
        for contents in (self.kv, *self.state):
            contents.fill()
        self.synchronize()

    def open(self, request: Request) -> None:
        sender = self.stock_class("SENDER")(self.manager, request.address, request.room)
        self.in_flight[request.room] = sender
        self.metadata.output_ids[request.slot, 0] = request.slot
        self.synchronize()
        if poll_until(sender.poll, KVPoll.WaitingForInput) != KVPoll.Failed:
            sender.init(len(request.source), request.slot)

    def send(self, request: Request) -> float:
        """Queue the request's chunks, and return when that began."""
        chunks = np.array_split(np.array(request.source, np.int32), request.num_chunks)
        sender, state = self.in_flight[request.room], self.state_indices(request)
        failed = sender.poll() == KVPoll.Failed
        began = time.perf_counter()
        for chunk in () if failed else chunks:
            sender.send(chunk, state if chunk is chunks[-1] else None)
        return began

    def start_computing(self, seconds: float) -> None:
        """As a scheduler does: a thread that keeps the GIL for so long at a time."""

        def compute() -> None:
            while not done.is_set():
                until = time.perf_counter() + seconds
                while time.perf_counter() < until:
                    pass
                time.sleep(0)

        done = threading.Event()
        self.stop_computing = done.set
        threading.Thread(target=compute).start()

    def raw_write_gb_per_s(self, num_pages: int) -> float:
        """The transport alone: one write of entry 0's first pages."""
        peer, transport = next(iter(self.manager._peers.values())), self.manager.transport
        size = num_pages * self.buffers.kv_item_lens[0]
        keys = (self.manager._local_keys.kv[0], peer.keys.kv[0])
        began = time.perf_counter()
        handle = transport.write(peer.remote, *keys, np.array([[0, 0, size]], np.uint64))
        while (result := transport.status(handle)).status.name == "PENDING":
            pass
        if result.reason:
            raise RuntimeError(result.reason)
        return size / (time.perf_counter() - began) / 1e9


class Decode(Endpoint):
    role = "decode"

    def __init__(self, spec: PeerSpec) -> None:
        super().__init__(spec)
        self.clear()

    def clear(self) -> None:
        for contents in (self.kv, *self.state):
            contents.clear()
        self.synchronize()

    def open(self, request: Request) -> None:
        poll_until(
            lambda: self.manager.try_ensure_parallel_info(request.address) or None, True, 0.1
        )
        receiver = self.stock_class("RECEIVER")(self.manager, request.address, request.room)
        self.in_flight[request.room] = receiver
        receiver.init(0)
        if poll_until(receiver.poll, KVPoll.WaitingForInput) != KVPoll.Failed:
            pages = np.array(request.target, np.int32)
            more = {"device_kv_indices": pages} if request.hisparse else {}
            receiver.send_metadata(pages, request.slot, self.state_indices(request), **more)

    def verify(self, requests: Sequence[Request]) -> bool:
        """Whether their every byte arrived and no other page changed. Leaves the pools clear."""
        arrived = [self.kv.take(request.source, request.target) for request in requests]
        for slot, request in {request.slot: request for request in requests}.items():
            arrived.append(int(self.metadata.output_ids[slot, 0]) == slot)
            for contents, items in zip(self.state, self.state_indices(request), strict=True):
                arrived.append(contents.take(items, items))
        self.metadata.output_ids.zero_()
        untouched = all(contents.is_clear() for contents in (self.kv, *self.state))
        if not untouched:
            self.clear()
        return all(arrived) and untouched


def poll_until(poll: Callable[[], Any], wanted: Any, pause_s: float = 0) -> Any:
    """Poll as a scheduler does, until `wanted` or Failed."""
    deadline = time.monotonic() + POLL_TIMEOUT_S
    while (status := poll()) not in (wanted, KVPoll.Failed):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the connector still reports {status} after {POLL_TIMEOUT_S} s")
        time.sleep(pause_s)
    return status
