"""NIXL writes whose end can be seen: SGLang's own, which it stops looking at once they have
failed, and the relay's."""

import ctypes
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import RLock
from typing import Any

import numpy as np
from nixl import _bindings
from nixl._api import nixl_xfer_handle
from sglang.srt.disaggregation.nixl.transport import NixlHandle, NixlTransport, _mem_kind
from sglang.srt.disaggregation.transport.base import Copy, Result, Status
from sglang.srt.environ import envs

from sgl_dsv4_pools.compat.connectors import Key, NixlRemoteBuffers
from sgl_dsv4_pools.pd.release import OpenWrites
from sgl_dsv4_pools.pd.send import relay
from sgl_dsv4_pools.pd.send.job import Devices, Job, Writes
from sgl_dsv4_pools.pd.send.relay import Outcome

_METHODS = (
    "13createXferReqERK14nixl_xfer_op_tRK12nixlDescListI13nixlBasicDescES7_RKNSt7__cxx1112basic_"
    "stringIcSt11char_traitsIcESaIcEEERP12nixlXferReqHPK21nixlAgentOptionalArgs",
    "11postXferReqEP12nixlXferReqHPK21nixlAgentOptionalArgs",
    "13getXferStatusEP12nixlXferReqH",
    "14releaseXferReqEP12nixlXferReqH",
)


class Transport(NixlTransport):
    def __init__(self, agent: object, is_gone: Callable[[str], bool]) -> None:
        """`is_gone(peer)` says whether it has left, and else has NIXL know it again."""
        super().__init__(agent=agent)
        self._is_gone = is_gone
        # The watch reloads a peer, which must not rebuild descriptors that are being posted.
        self._locks = [RLock() for _ in range(64)]
        self.calls = _native_calls(self._agent.agent)

    def wire(self, remote: NixlRemoteBuffers) -> "Wire":
        return Wire(self, remote)

    def write_all(self, remote: NixlRemoteBuffers, copies: Sequence[Copy]) -> list[NixlHandle]:
        return self.noted(remote, super().write_all(remote, copies))

    def write_prepared(self, *, remote: NixlRemoteBuffers, **blocks: object) -> list[NixlHandle]:
        with self._lock_of(remote):
            return self.noted(remote, super().write_prepared(remote=remote, **blocks))

    def discard_prepared(self, *, remote: NixlRemoteBuffers | None, layout: str) -> None:
        with self._lock_of(remote):
            super().discard_prepared(remote=remote, layout=layout)

    def reload(self, remote: NixlRemoteBuffers) -> None:
        with self._lock_of(remote):
            if not self.is_loaded(remote):
                super().reload(remote)

    def has_ended(self, handle: NixlHandle) -> bool:
        if handle.xfer is None or _is_done(handle):
            return True
        try:
            if self._agent.check_xfer_state(handle.xfer) == "DONE":
                return True
            handle.silent_since = None
        except (_bindings.nixlRemoteDisconnectError, _bindings.nixlNotPostedError):
            self._is_gone(handle.peer)
            return True  # its endpoint is closed, with all it held, or it never began
        except Exception:
            # No proof. Once one write has failed, NIXL hides the others until it knows the
            # peer again, and they may be running over endpoints of their own. A backend's error
            # it repeats for good, so that write is held for as long as a silent host's.
            now = time.monotonic()
            handle.silent_since = handle.silent_since or now
            if now - handle.silent_since >= envs.SGLANG_DISAGGREGATION_WAITING_TIMEOUT.get():
                return True
        return self._is_gone(handle.peer)

    def _lock_of(self, remote: NixlRemoteBuffers | None) -> RLock:
        return self._locks[hash(remote and remote.agent_name) % len(self._locks)]

    def noted(self, remote: NixlRemoteBuffers, handles: list[NixlHandle]) -> list[NixlHandle]:
        """Which of them will fail is not known yet, so they are all noted until they are done."""
        noted: list[Any] = OpenWrites.of_this_thread()
        noted[:] = [write for write in noted if not _is_done(*write.args)]
        for handle in handles:
            handle.peer, handle.silent_since = remote.agent_name, None
            noted.append(partial(self.has_ended, handle))
        return handles


class Wire:
    max_writes = None

    def __init__(self, transport: Transport, remote: NixlRemoteBuffers) -> None:
        self._transport, self._remote, self._agent = transport, remote, transport._agent
        self.has_ended = transport.has_ended

    def devices(self, source: Key, target: Key) -> Devices:
        return self._transport._registrations[source][2], self._remote.devices[target]

    def addresses(self, source: Key, target: Key) -> tuple[int, int]:
        return self._transport._registrations[source][0], self._remote.bases[target]

    def run(self, job: Job) -> list[NixlHandle]:
        steps, lists = job.steps, {}
        for at, (writes, devices) in job.batches.items():
            lists[int(steps["writes"][at])] = sides = self._lists(writes, devices)
            if self._transport.calls:
                steps["source_list"][at], steps["target_list"][at] = map(_address_in, sides)
        failed = relay.run(steps, job.pack, self.actor(lists), math.inf, may_nap=False)
        if failed == len(steps):
            return []
        why = Result(Status.FAILED, f"NIXL: {relay.why_failed(steps[failed])}")
        requests = filter(None, steps["batch"].tolist())
        handles = [
            NixlHandle(xfer=nixl_xfer_handle(self._agent.agent, request), result=why)
            for request in requests
        ]
        if not handles:
            raise RuntimeError(why.reason)
        return self._transport.noted(self._remote, handles)

    def actor(self, lists: Mapping[int, Sequence[object]]) -> relay.Actor:
        """`lists` are by the address of their writes."""
        agent, peer, write = self._agent.agent, self._remote.agent_name, _bindings.NIXL_WRITE
        if calls := self._transport.calls:
            context = relay.Words(*calls, ctypes.c_char_p(peer.encode()), int(write))
            return relay.Actor(relay.library().nixl_post, relay.library().nixl_poll, context)

        def post(step: Any) -> Outcome:  # each call raises for a failure
            step["batch"] = agent.createXferReq(write, *lists[int(step["writes"])], peer, b"", [])
            agent.postXferReq(int(step["batch"]), b"")
            return Outcome.DONE

        def poll(step: Any) -> Outcome:
            if agent.getXferStatus(request := int(step["batch"])) != _bindings.NIXL_SUCCESS:
                return Outcome.PENDING
            step["batch"] = 0
            agent.releaseXferReq(request)
            return Outcome.DONE

        return relay.Actor(relay.in_python(post), relay.in_python(poll))

    def _lists(self, writes: Writes, devices: Devices) -> list[object]:
        rows, lists = np.empty(writes.shape, np.uint64), []
        writes_at, rows_at = writes.ctypes.data, rows.ctypes.data
        for side, device in enumerate(devices):
            relay.library().one_side(writes_at, len(rows), side, max(device, 0), rows_at)
            lists.append(_bindings.nixlXferDList(self._agent.nixl_mems[_mem_kind(device)], rows))
        return lists


def _native_calls(agent: object) -> list[int]:
    """The agent's address and its methods'. Empty on a release whose insides we do not know."""
    library, names = ctypes.CDLL(_bindings.__file__), [f"_ZNK9nixlAgent{m}" for m in _METHODS]
    if type(type(agent)).__name__ != "pybind11_type" or not all(hasattr(library, n) for n in names):
        return []
    return relay.Words(_address_in(agent), *(library[name] for name in names)).words[:]


def _address_in(bound: object) -> int:
    """pybind11 keeps the address of its C++ object right after the Python object's head."""
    return ctypes.c_int64.from_address(id(bound) + object.__basicsize__).value


def _is_done(handle: NixlHandle) -> bool:
    return handle.result is not None and handle.result.status is Status.DONE
