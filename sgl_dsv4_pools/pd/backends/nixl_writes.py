"""NIXL writes whose end can be seen: SGLang's own, which it stops looking at once they have
failed, and the relay's."""

import ctypes
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from threading import Condition, RLock
from typing import Any

import numpy as np
from nixl import _bindings
from sglang.srt.disaggregation.nixl.transport import NixlHandle, NixlTransport, _mem_kind
from sglang.srt.disaggregation.transport.base import Copy, Result, Status

from sgl_dsv4_pools.compat.connectors import Key, NixlRemoteBuffers
from sgl_dsv4_pools.pd.release import OpenWrites
from sgl_dsv4_pools.pd.send import relay
from sgl_dsv4_pools.pd.send.pipeline import Job
from sgl_dsv4_pools.pd.send.relay import Outcome, Stage

_POST = "_ZNK9nixlAgent11postXferReqEP12nixlXferReqHPK21nixlAgentOptionalArgs"
_STATUS = "_ZNK9nixlAgent13getXferStatusEP12nixlXferReqH"


class Transport(NixlTransport):
    def __init__(self, agent: object, is_gone: Callable[[str], bool]) -> None:
        """`is_gone(peer)` says whether it has left, and else has NIXL know it again."""
        super().__init__(agent=agent)
        self._is_gone = is_gone
        # The watch reloads a peer, which must not rebuild descriptors that are being posted.
        self._locks = [RLock() for _ in range(64)]
        self._jobs: Counter[str] = Counter()  # by peer
        self._job_ended = Condition()

    def wire(self, remote: NixlRemoteBuffers, source: Key, target: Key) -> "Wire":
        return Wire(self, remote, (self._registrations[source][2], remote.devices[target]))

    @cached_property
    def actor(self) -> relay.Actor:
        calls, agent = relay.library(), self._agent.agent
        library = ctypes.CDLL(_bindings.__file__)
        is_known = type(type(agent)).__name__ == "pybind11_type"
        if is_known and hasattr(library, _POST) and hasattr(library, _STATUS):
            # pybind11 keeps the address of its C++ object right after the Python object's head.
            address = ctypes.c_int64.from_address(id(agent) + object.__basicsize__).value
            context = relay.Words(address, library[_POST], library[_STATUS])
            return relay.Actor(calls.nixl_post, calls.nixl_poll, context)
        return self.python_actor()

    def python_actor(self) -> relay.Actor:
        agent = self._agent.agent

        def post(step: Any) -> Outcome:
            agent.postXferReq(int(step["batch"]), b"")  # it raises for a failure
            return Outcome.DONE

        def poll(step: Any) -> Outcome:
            is_done = agent.getXferStatus(int(step["batch"])) == _bindings.NIXL_SUCCESS
            return Outcome.DONE if is_done else Outcome.PENDING

        return relay.Actor(relay.in_python(post), relay.in_python(poll))

    def wait(self, handles: Sequence[NixlHandle]) -> None:
        """Until all are done or one has failed. SGLang would win the GIL back for each poll."""
        results = [handle.result for handle in handles]
        pending = [handle for handle in handles if handle.result is None]
        if pending and not any(r and r.status is Status.FAILED for r in results):
            steps = relay.new_steps(len(pending))
            steps["stage"], steps["num_writes"] = Stage.POSTED, 1
            self.drive(steps, relay.NO_ACTOR, pending, math.inf)

    def drive(
        self, steps: relay.Steps, pack: relay.Actor, handles: Sequence[NixlHandle], seconds: float
    ) -> list[NixlHandle]:
        """Run the relay over a handle a step. Returns those that it got to."""
        steps["batch"] = [handle.xfer._handle for handle in handles]
        failed, reached = relay.run(steps, pack, self.actor, seconds, may_nap=False), []
        for at, (stage, handle) in enumerate(zip(steps["stage"].tolist(), handles, strict=True)):
            if at == failed:
                handle.result = Result(Status.FAILED, f"NIXL: {relay.why_failed(steps[at])}")
                handle.xfer = handle.xfer if stage >= Stage.PACKED else None
            elif stage == Stage.ENDED:
                handle.result = Result(Status.DONE)
            if at == failed or stage >= Stage.POSTED:
                reached.append(handle)
        return reached

    @contextmanager
    def job_for(self, remote: NixlRemoteBuffers) -> Iterator[Any]:
        """Gives the agent. Requests made meanwhile will not be posted to a reloaded peer."""
        with self._job_ended:
            self._jobs[remote.agent_name] += 1
        try:
            yield self._agent
        finally:
            with self._job_ended:
                self._jobs -= Counter([remote.agent_name])
                self._job_ended.notify_all()

    def write_all(self, remote: NixlRemoteBuffers, copies: Sequence[Copy]) -> list[NixlHandle]:
        return self.noted(remote, super().write_all(remote, copies))

    def write_prepared(self, *, remote: NixlRemoteBuffers, **blocks: object) -> list[NixlHandle]:
        with self._lock_of(remote):
            return self.noted(remote, super().write_prepared(remote=remote, **blocks))

    def discard_prepared(self, *, remote: NixlRemoteBuffers | None, layout: str) -> None:
        with self._lock_of(remote):
            super().discard_prepared(remote=remote, layout=layout)

    def reload(self, remote: NixlRemoteBuffers) -> None:
        """The wait is short, as a job for a peer that NIXL has dropped fails at once."""
        with self._job_ended, self._lock_of(remote):
            while self._jobs[remote.agent_name] and not self.is_loaded(remote):
                self._job_ended.wait(0.1)
            if not self.is_loaded(remote):
                super().reload(remote)

    def has_ended(self, handle: NixlHandle) -> bool:
        if handle.xfer is None or _is_done(handle):
            return True
        try:
            if self._agent.check_xfer_state(handle.xfer) == "DONE":
                return True
        except _bindings.nixlRemoteDisconnectError:  # its endpoint is closed, with all it held
            self._is_gone(handle.peer)
            return True
        except Exception:
            # No proof. Once one write has failed, NIXL hides the others until it knows the
            # peer again, and they may be running over endpoints of their own.
            pass
        return self._is_gone(handle.peer)

    def _lock_of(self, remote: NixlRemoteBuffers | None) -> RLock:
        return self._locks[hash(remote and remote.agent_name) % len(self._locks)]

    def noted(self, remote: NixlRemoteBuffers, handles: list[NixlHandle]) -> list[NixlHandle]:
        """Which of them will fail is not known yet, so they are all noted until they are done."""
        noted: list[Any] = OpenWrites.of_this_thread()
        noted[:] = [write for write in noted if not _is_done(*write.args)]
        for handle in handles:
            handle.peer = remote.agent_name
            noted.append(partial(self.has_ended, handle))
        return handles


class Wire:
    max_writes = None

    def __init__(
        self, transport: Transport, remote: NixlRemoteBuffers, devices: tuple[int, int]
    ) -> None:
        self._transport, self._remote, self._devices = transport, remote, devices
        self.has_ended, self.is_done = transport.has_ended, _is_done

    def run(self, job: Job) -> list[NixlHandle]:
        rows = np.empty((2, len(job.writes), 3), np.uint64)  # address, length and device, a side
        rows[..., 0], rows[..., 1] = job.writes.T[:2], job.writes[:, 2]
        rows[0, :, 2], rows[1, :, 2] = (max(device, 0) for device in self._devices)
        sides = list(zip(rows, map(_mem_kind, self._devices), strict=True))
        with self._transport.job_for(self._remote) as agent:

            def request(span: slice) -> NixlHandle:
                lists = (agent.get_xfer_descs(side[span], kind) for side, kind in sides)
                return NixlHandle(
                    xfer=agent.initialize_xfer("WRITE", *lists, self._remote.agent_name)
                )

            handles, seconds = list(map(request, job.spans())), math.inf if job.waits else 0
            reached = self._transport.drive(job.steps, job.pack, handles, seconds)
        return self._transport.noted(self._remote, reached)


def _is_done(handle: NixlHandle) -> bool:
    return handle.result is not None and handle.result.status is Status.DONE
