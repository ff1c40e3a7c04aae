"""Ranks with SGLang's real radix cache, whose cached bytes the weightless model checks."""

import ctypes
import os
import time
import zlib
from array import array
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.base_prefix_cache import EvictParams
from sglang.srt.mem_cache.unified_cache.components import ComponentType
from sglang.srt.sampling.sampling_params import SamplingParams

from sgl_dsv4_pools.bench.host_copies import CopyBench
from sgl_dsv4_pools.compat.api_check import StartupError
from sgl_dsv4_pools.device import ipc, ranks
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.layout import Layout
from sgl_dsv4_pools.hicache import fence
from sgl_dsv4_pools.hicache.host_pools import DeviceBuffers
from sgl_dsv4_pools.hicache.storage.swa_policy import TRIAL_TOKENS
from sgl_dsv4_pools.hicache.transfer_engine import batches_at
from sgl_dsv4_pools.kernels.host_copy import PageCopy
from sgl_dsv4_pools.testing.weightless.oracle import OracleStep
from sgl_dsv4_pools.verify.host_round_trip import round_trip
from support import host_ipc


def _mappable(spec):
    if spec.device == "cuda" or not spec.variables.get("MAPPABLE"):
        return nullcontext()
    host_ipc.install()
    return host_ipc.SharedTensors()


class CheckedRank(CopyBench):
    def __init__(self, spec):
        with _mappable(spec):
            super().__init__(spec)
        self.chunk = 1024

    def start_exchanging(self, request):
        """The second rank takes its device pages from the other end."""
        self.no_exchange_because = None
        with _mappable(self.spec):
            plan = self.start(True, request)
        self.flush()
        return plan

    def end_the_trial(self):
        self.skip_budget.count_prompt(TRIAL_TOKENS)

    def refuse_to_map(self):
        def refuse(*_):
            raise RuntimeError("no peer access")

        ipc.map_places = refuse

    def load_behind_a_late_forward(self, *page_counts):
        """Queued loads, into pages that a forward still writes. Did every byte come back?"""
        controller, total = self.cache.cache_controller, sum(page_counts)
        device = torch.get_device_module(self.spec.device)
        old, new = torch.arange(256, 256 + 512 * total, device=self.spec.device).chunk(2)
        buffers = [mirror.device for mirror in self.cache.full_kv_pool_host.mirrors]
        for rows in buffers:
            rows.random_(256)
        on_host = controller.write(old)
        controller.start_writing()
        self.fence_on_streams()
        for cycles in (1, 400_000_000):  # a kernel's first use may wait for all streams
            device.synchronize()
            with device.stream(controller.load_fence_stream):
                if self.spec.device == "cuda":
                    torch.cuda._sleep(cycles)
                for rows in buffers:
                    rows[1 + total :] = 0
        sizes = [256 * count for count in page_counts]
        for source, target in zip(on_host.split(sizes), new.split(sizes), strict=True):
            controller.load(source, device_indices=target)
        controller.start_loading()
        device.synchronize()
        return all(torch.equal(*rows[1 : 1 + 2 * total].chunk(2)) for rows in buffers)

    def skip_barriers(self):
        self.cache.cache_controller.l2_transfer_engine._barrier = lambda _: None

    def may_send_first(self, prompt):
        """As prefill would decide it during the prompt's last forward pass."""
        from sgl_dsv4_pools.pd.prefill.overlap import _may_send_first

        def forward(req, *_):
            req.pending_bootstrap = False
            batch = SimpleNamespace(reqs=[req], chunked_req=None)
            verdicts.append(_may_send_first(SimpleNamespace(tree_cache=self.cache), batch))

        verdicts = []
        self.serve(array("q", prompt), self.chunk, forward)
        return verdicts[-1]

    def in_session(self, prompt):
        served = self.serve(array("q", prompt), self.chunk, session="open")
        self.evict_from_device()
        return served

    def evict_from_device(self):
        self.cache.evict(EvictParams(num_tokens=1 << 30))

    def fill_host(self):
        pool = self.cache.full_kv_pool_host
        pool.alloc(pool.available_size())

    def ask(self, prompts, outputs=None):
        """For each prompt: a digest of every cached byte that it read, and how it was served."""
        answers = []
        for prompt, output in zip(prompts, outputs or [()] * len(prompts), strict=True):
            digests, tokens = [], torch.tensor([*prompt, *output], device=self.spec.device)
            forward = partial(self._forward, tokens, digests)
            served = self.serve(array("q", prompt), self.chunk, forward, output)
            answers.append((digests[-1], served))
        torch.get_device_module(self.spec.device).synchronize()
        self.cache.check_hicache_events()
        self.cache.sanity_check()
        return answers

    def cold(self, prompts, outputs=None):
        digests = []
        for prompt, output in zip(prompts, outputs or [()] * len(prompts), strict=True):
            digests.append(self.ask([prompt], [output])[0][0])
            self.flush()
        return digests

    def _forward(self, tokens, digests, req, start, end):
        counter = self.cache.cache_controller.layer_done_counter
        counter.set_consumer(counter.producer_index)
        slots = self.cache.req_to_token_pool.req_to_token[req.kv.req_pool_idx, :end].long()
        if self.pool.request_window is not None:
            return digests.append(self._digest_of_kv_pages(slots, tokens, start, end))
        digest = 0
        for pool in (self.pool, *self.drafts):
            pool.register_mapping(self.pool.full_to_swa_index_mapping)
            step = OracleStep(pool, req.kv.req_pool_idx, slots, tokens[start:end])
            digest += sum(map(step.run_layer, range(len(pool.compression_ratios))))
        digests.append(digest)

    def _digest_of_kv_pages(self, slots, tokens, start, end):
        """Under encoder replay they are all that a hit reads."""
        pages, digest = slots[: end // 256 * 256 : 256] // 256, 0
        for number, buffer in enumerate(DeviceBuffers.of(self.pool).pages):
            for at in range(start // 256, len(pages)):
                seed = zlib.crc32(tokens[: 256 * (at + 1)].cpu().numpy(), number)
                data = np.random.default_rng(seed).integers(256, size=buffer.rows.shape[1])
                buffer.rows[pages[at]] = torch.from_numpy(data).to(buffer.rows)
            digest = zlib.crc32(buffer.rows[pages].cpu().numpy(), digest)
        return digest

    def trim_more(self, name, extra_bytes):
        """As if a hit read less of that kind of entry than it does."""
        unread = Layout.unread_bytes
        Layout.unread_bytes = lambda layout, entry: (
            unread(layout, entry) + (extra_bytes if entry.name == name else 0)
        )

    def round_trip(self, prompt):
        """The entries that `verify` would find changed by the host tier."""
        found = []
        self.cache.on_prefilled = lambda cache, req: found.append(round_trip(cache, req, 2))
        self.ask([prompt])
        self.cache.on_prefilled = None
        return found[0]

    def flush(self):
        self.cache.reset()
        (allocator := self.cache.token_to_kv_pool_allocator).clear()
        if self.spec.rank == 1 and self.no_exchange_because is None:
            for part in (allocator.full_attn_allocator, allocator.swa_attn_allocator):
                part.free_pages = part.free_pages.flip(0)

    def free_after_evicting_everything(self):
        """Device pages, device SWA pages, host pages and host SWA pages."""
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        cache, allocator = self.cache, self.cache.token_to_kv_pool_allocator
        cache.evict(EvictParams(num_tokens=1 << 30))
        cache.evict_host(1 << 30, ComponentType.FULL)
        pools = (
            *(allocator.full_attn_allocator, allocator.swa_attn_allocator),
            *(cache.full_kv_pool_host, cache.swa_kv_pool_host),
        )
        return tuple(pool.available_size() // 256 for pool in pools)

    def pages_by_events(self):
        """How many pages a router would place in each tier, and how many the pools hold."""
        held = {"GPU": set(), "CPU_PINNED": set()}
        for event in self.cache.take_events():
            if type(event).__name__ == "BlockStored":
                held[event.medium].update(event.block_hashes)
            elif type(event).__name__ == "BlockRemoved":
                held[event.medium].difference_update(event.block_hashes)
        device = self.cache.token_to_kv_pool_allocator.full_attn_allocator
        on_device = (device.size - device.available_size()) // 256
        return [*map(len, held.values())], [on_device, self.cache.full_kv_pool_host.num_held]

    def plan(self):
        return self.tier.plan

    def facts(self):
        copy = self.tier.copy
        return {
            "sharers": copy.sizes.sharers,
            "why_untrimmed": self.tier.untrimmed_because,
            "swa_page_bytes": copy.sizes.swa_page_bytes,
            "why": copy.unshared_because,
            "why_all": copy.no_exchange_because,
            "core": type(self.cache.tree_core).__name__,
            "placement": copy.memory.place([0]),
        }

    def refusal(self, method, *args):
        try:
            getattr(self, method)(*args)
        except (ConfigError, StartupError, fence.RanksDiverged, ValueError) as error:
            return str(error)
        return None

    def attach_storage(self):
        self.cache.cache_controller.attach_storage_backend(storage_backend="file")

    def acknowledge_alone(self):
        """As SGLang's write-back paths and later pipeline stages do: only our fence is left."""
        self.cache_group = [dist.new_group([rank]) for rank in range(self.spec.world_size)][
            self.spec.rank
        ]

    def fence_on_streams(self):
        controller = self.cache.cache_controller
        controller.load_fence_stream = controller.write_fence_stream = torch.get_device_module(
            self.spec.device
        ).Stream()

    def slow_down(self):
        engine = self.cache.cache_controller.l2_transfer_engine
        copy = engine._copy

        def late(planes, batches, to_host, stream):
            if self.spec.device == "cpu":
                time.sleep(0.03)
            else:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(100_000_000)
            copy(planes, batches, to_host, stream)

        engine._copy = late

    def copy_with_the_interpreted_kernel(self):
        """With the arguments that a GPU's copies get."""
        engine = self.cache.cache_controller.l2_transfer_engine
        kernel = PageCopy(*(pool.mirrors for pool in engine._pools))

        def prepare(slots, routes, _):
            slots = [at if at is None else at.long().contiguous() for at in slots]
            engine.in_use = slots, np.concatenate(routes, axis=None)
            return batches_at(slots, routes, engine.in_use[1].ctypes.data)

        engine._prepare = prepare
        engine._copy = lambda mirrors, batches, to_host, _: kernel(mirrors, batches, to_host)

    def from_storage(self, prompt):
        self.prefetch(Req("stored", "", array("q", prompt), SamplingParams()))

    def drop_fence(self):
        fence.Fence._wait = lambda *_: None

    def take_a_host_page(self):
        self.cache.full_kv_pool_host.alloc(256)

    def shorten_timeout(self):
        fence.TIMEOUT_S = 0.5

    def refuse_to_open(self):
        def refuse(handle):
            raise PermissionError(13, "Permission denied")

        ranks.open_file = refuse

    def shrink_dev_shm(self):
        """In a mount namespace of this process's own."""
        libc = ctypes.CDLL(None, use_errno=True)
        new_mounts, private_tree = 0x20000, (1 << 18) | (1 << 14)
        failed = (
            libc.unshare(new_mounts)
            or libc.mount(None, b"/", None, private_tree, None)
            or libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", 0, b"size=1m")
        )
        return os.strerror(ctypes.get_errno()) if failed else None
