"""Runs in the connector processes."""

import fcntl
import importlib
import socket
import struct
import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import requests
import torch
from prometheus_client import REGISTRY
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.transport.base import Result, Status
from sglang.srt.mem_cache import deepseek_v4_memory_pool

from sgl_dsv4_pools.pd.decode import handshake
from sgl_dsv4_pools.pd.failure_detector import PeerState
from sgl_dsv4_pools.pd.transfer.costs import LinkCosts
from sgl_dsv4_pools.pd.transfer.job import TransferJob, WriteFailed
from sgl_dsv4_pools.testing.rigs import connector
from sgl_dsv4_pools.testing.rigs.connector import Decode, Prefill
from support import host_ipc
from support.page_strategies import ALWAYS_GATHER

SIOCSIFFLAGS = 0x8914


class Probed:
    def __init__(self, spec):
        self.dead_threads = []
        threading.excepthook = lambda event: self.dead_threads.append(repr(event.exc_value))
        if "TEST_SM120" in spec.variables:
            deepseek_v4_memory_pool.get_platform = lambda: SimpleNamespace(is_sm120=True)
        if release := spec.variables.get("TEST_MOONCAKE_RELEASE"):
            from sgl_dsv4_pools.pd.transfer import mooncake_engine

            mooncake_engine.TESTED_RELEASES = (release,)
        stands_in = spec.mapped and spec.device == "cpu"
        if stands_in:
            host_ipc.install()
        with host_ipc.SharedTensors() if stands_in and self.role == "decode" else nullcontext():
            super().__init__(spec)

    def _build_buffers(self):
        super()._build_buffers()
        if size := int(self.spec.variables.get("TEST_DRAFT_PAGE_BYTES", 0)):  # as a dense draft's
            self.draft_kv = torch.ones(
                self.spec.num_pages, size, dtype=torch.uint8, device=self.spec.device
            )
            self.buffers.kv_data_ptrs.append(self.draft_kv.data_ptr())
            self.buffers.kv_data_lens.append(self.draft_kv.nbytes)
            self.buffers.kv_item_lens.append(size)
            self.buffers.num_draft_entries = 1

    def set_patience(self, seconds):
        connector.POLL_TIMEOUT_S = seconds

    def lost_threads(self):
        return self.dead_threads

    def poll(self, room):
        return self.in_flight[room].poll()

    def has_failed(self, room):
        return self.poll(room) == KVPoll.Failed

    def abort(self, room):
        self.in_flight[room].abort()


class ProbedDecode(Probed, Decode):
    def may_reuse_pages(self, room):
        """As SGLang's transfer queue decides it for a failed request, timeout aside."""
        receiver = self.in_flight[room]
        receiver.ensure_abort_notified(force_arm=True)
        return self.manager.is_abort_release_safe(room, len(receiver.bootstrap_infos))

    def http_calls_to_refuse(self, request):
        """On the calling thread, which in a server is the scheduler's."""
        calls, send = [], requests.Session.send

        def counting(*args, **kwargs):
            calls.append(threading.current_thread())
            return send(*args, **kwargs)

        with patch.object(requests.Session, "send", counting):
            self.open(request)
        return calls.count(threading.current_thread()), self.wait(request.room)[1]

    def refused_prefills(self):
        return list(self.manager.dsv4_pools.prefills._refused)

    def garble_hello(self, body):
        encode = handshake.encode_hello
        handshake.encode_hello = lambda hello: [*encode(hello)[:3], body]

    def change_offer(self, changes):
        prefills = self.manager.dsv4_pools.prefills
        if changes.pop("handles", None):
            handles = (a._replace(handle=b"/nowhere") for a in prefills.offer.allocations)
            changes["allocations"] = tuple(handles)
        prefills.offer = prefills.offer._replace(**changes)

    def tell_prefill(self, room, frames):
        handshake.tell_prefill(self.in_flight[room], frames)

    def soil_draft_window(self):
        self.draft_pool.get_swa_raw_buffer(0).fill_(7)

    def draft_pages_cleared(self):
        return (self.draft_pool.get_swa_raw_buffer(0) == 0).all(1).nonzero().flatten().tolist()

    def live_state(self, slot, length):
        return live_state(self.pool, slot, length)

    def held_pages(self):
        return REGISTRY.get_sample_value("sglang:dsv4_pools_held_pages", {"rank": "0"})

    def stays_clear(self, seconds):
        self.clear()
        time.sleep(seconds)
        return self.verify([])

    def cut_link_once_bytes_arrive(self, request, name):
        """Returns whether the request's last page was still to come."""
        entries = [words.numpy() for words in self.kv._words.values()]
        while not any(words[request.target[0], 0] for words in entries):
            time.sleep(0.001)
        with socket.socket() as control:  # starting `ip` would take longer than the write
            fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16s24x", name.encode()))
        return not all(words[request.target[-1], -1] for words in entries)

    def kv_arrived(self, request):
        return self.kv.take(request.source, request.target) and self.kv.is_clear()


class EagerPrefill(Probed, Prefill):
    """Gathers wherever it can: on a CPU the real cost model seldom does."""

    def __init__(self, spec):
        super().__init__(spec)
        if spec.plugin:
            self.manager.dsv4_pools.sender.first_costs = ALWAYS_GATHER
            LinkCosts.observe = lambda *_: None

    def mapped_bytes(self):
        labels = {"rank": "0", "path": "mapped"}
        return REGISTRY.get_sample_value("sglang:dsv4_pools_handoff_bytes_total", labels)

    def pools_mapped(self):
        pools = self.manager.dsv4_pools.sender.mapped._pools
        return sum(bool(pool.mappings) for pool in list(pools.values()))

    def gathered_bytes(self):
        labels = {"rank": "0", "path": "gathered"}
        return REGISTRY.get_sample_value("sglang:dsv4_pools_handoff_bytes_total", labels)

    def direct_bytes(self):
        labels = {"rank": "0", "path": "direct"}
        return REGISTRY.get_sample_value("sglang:dsv4_pools_handoff_bytes_total", labels)

    def peers_kept(self):
        rank = self.manager.dsv4_pools
        rank.decodes._next_probe = 0
        return len(rank.decodes._peers), len(rank.sender._links)

    def take_decodes_for_lost(self):
        decodes = self.manager.dsv4_pools.decodes
        lost = {"look": lambda addresses: dict.fromkeys(addresses, PeerState.EXITED)}
        with patch.object(decodes, "_probes", SimpleNamespace(**lost)):
            decodes._probe_all(time.monotonic())

    def note_batches(self):
        """Their bytes, but for the metadata's."""
        self.batch_bytes, post = [], self._wire().post

        def noting(wire, writes, *more):
            if (size := sum(writes.lengths)) != sum(self.buffers.aux_item_lens):
                self.batch_bytes.append(size)
            return post(wire, writes, *more)

        self._wire().post = noting

    def _wire(self):
        backend = self.spec.backend
        module = importlib.import_module(f"sgl_dsv4_pools.pd.transfer.{backend}")
        return getattr(module, f"{backend.title()}PeerTransport")

    def batches(self):
        return self.batch_bytes

    def staging_is_free(self):
        return self.manager.dsv4_pools.sender.pipeline.staging.turns.is_free

    def send_all(self, requests):
        for request in requests:
            self.send(request)

    def live_state(self, slot, length):
        return live_state(self.pool, slot, length)

    def scramble_state(self):
        """Anything that this rank sends of its state will now fail decode's check."""
        for contents in self.state:
            contents.clear()

    def stall_next_write(self):
        self.stalled, self.resume = threading.Event(), threading.Event()
        run = TransferJob.run

        def stall(job):
            self.stalled.set()
            self.resume.wait()
            return run(job)

        TransferJob.run = stall

    def wait_until_stalled(self):
        return self.stalled.wait(60)

    def resume_write(self):
        self.resume.set()

    def gives_head_start(self, room, most_s, *work):
        """Whether a scheduler with this work caches the prompt only once it has been sent."""
        from sgl_dsv4_pools.pd.prefill import overlap

        idle = {"waiting_queue": [], "inflight_steps": [], "chunked_req": None}
        queue = SimpleNamespace(kv_manager=self.manager)
        busy = {name: ["another"] for name in work}
        scheduler = SimpleNamespace(disagg_prefill_bootstrap_queue=queue, **idle | busy)
        with patch.object(overlap, "_HEAD_START_S", most_s):
            overlap._give_head_start(scheduler, SimpleNamespace(bootstrap_room=room))
        return self.manager.check_status(room) == KVPoll.Success

    def waits_as_dummy_rank(self, room):
        with patch.object(self.manager, "_room_notify_targets", lambda _: []):
            return self.gives_head_start(room, 3600)

    def fail_over_new_socket(self, room):
        """As once keepalive has dropped the control connection."""
        while self.manager._socket_cache:
            self.manager._socket_cache.popitem()[1].close(linger=0)
        self.manager.conclude_failure(bootstrap_room=room, failure_reason="staged")

    def resume_write_in(self, seconds):
        threading.Timer(seconds, self.resume.set).start()

    def give_up_next_write(self):
        """As after an error that leaves the write running."""
        self._fail_next_step()

    def lose_sight_of_next_write(self, error):
        """NIXL repeats its error at every later look, as after a cut link."""
        from nixl import _bindings

        def look(_):
            raise getattr(_bindings, error)(error)

        self.manager.transport._agent.check_xfer_state = look
        self._fail_next_step()

    def refuse_submits(self, is_reachable):
        """As Mooncake does when a card fails in the middle of a batch, or a peer is cut off."""
        transport = self.manager.transport
        submit = transport.seen.submit

        def refuse(session, *writes):
            batch_id = submit(session, *writes) if is_reachable else 0
            return 0 if writes[0] else batch_id

        transport.seen.submit, transport.is_tcp = refuse, False

    def fail_mooncakes_next_tries(self, count):
        """Each reports a failure once its writes have ended. There are two cards to try."""
        transport, failures = self.manager.transport, [Status.FAILED] * count
        status, transport.tries = transport.seen.status, 3

        def failing(*batch):
            found = status(*batch)
            return failures.pop() if failures and found is Status.DONE else found

        transport.seen.status = failing

    def forget_decode_before_next_post(self):
        """As when another thread's write fails between the making of a write and its posting."""
        agent = self.manager.transport._agent

        def forgetful(operation, ours, theirs, peer):
            del agent.initialize_xfer
            made = agent.initialize_xfer(operation, ours, theirs, peer)
            agent.remove_remote_agent(peer)
            return made

        agent.initialize_xfer = forgetful

    def fail_next_write(self):
        if self.spec.plugin:
            return self._fail_next_step()
        transport = self.manager.transport
        status, failed = transport.status, []

        def fail_the_first_to_end(handle):
            if not failed and status(handle).status is Status.DONE:
                failed.append(handle)
            return Result(Status.FAILED, "cable pulled") if handle in failed else status(handle)

        transport.status = fail_the_first_to_end

    def _fail_next_step(self):
        """Its writes are posted, and the first look at them finds a failure."""
        wire = self._wire()
        is_done = wire.is_done

        def fail(*_):
            wire.is_done = is_done
            raise WriteFailed("cable pulled")

        wire.is_done = fail

    def scheduler_would_wait(self, room):
        return self.manager.awaits_dequeued_chunk(room)

    def poison_the_worker(self):
        for queue in self.manager.transfer_queues:
            queue.put(object())


def live_state(pool, slot, length):
    """The state rows that the next step reads, found by SGLang's own ring addressing."""
    rows = []
    for state in filter(None, (*pool.compress_state_pools, *pool.indexer_compress_state_pools)):
        if state.request_scoped:
            positions = torch.arange(length - length % state.ratio, length)
            where = state.translate_from_req_position_to_state_loc(slot, positions)
        else:
            where = state.translate_from_swa_loc_to_state_loc(
                slot * 256 + torch.arange(length)[-8:]
            )
        rows.append(state.kv_score_buffer.kv_score[where].view(torch.uint8).cpu().numpy().tobytes())
    return rows
