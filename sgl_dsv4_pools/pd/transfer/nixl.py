"""NIXL writes whose end can be seen: SGLang's own, which it stops looking at once they have
failed, and the relay's."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import RLock
from typing import Any

import numpy as np
from nixl import _bindings
from nixl._api import nixl_xfer_handle
from sglang.srt.disaggregation.nixl.transport import NixlHandle, NixlTransport, _mem_kind
from sglang.srt.disaggregation.transport.base import Copy, Result, Status

from sgl_dsv4_pools.compat.connectors import Key, NixlRemoteBuffers
from sgl_dsv4_pools.pd.deferred_release import OpenWrites, unprovable_write
from sgl_dsv4_pools.pd.transfer import relay
from sgl_dsv4_pools.pd.transfer.job import Devices, TransferJob, Writes
from sgl_dsv4_pools.pd.transfer.relay import Outcome

_METHODS = (
    "13createXferReqERK14nixl_xfer_op_tRK12nixlDescListI13nixlBasicDescES7_RKNSt7__cxx1112basic_"
    "stringIcSt11char_traitsIcESaIcEEERP12nixlXferReqHPK21nixlAgentOptionalArgs",
    "11postXferReqEP12nixlXferReqHPK21nixlAgentOptionalArgs",
    "13getXferStatusEP12nixlXferReqH",
    "14releaseXferReqEP12nixlXferReqH",
)
_LOOK_AT_REQUEST_S = 1.0


class ObservedNixlTransport(NixlTransport):
    def __init__(
        self,
        agent: object,
        is_gone: Callable[[str], bool],
        is_wanted: Callable[[], bool],
        spreads_batches: bool,
    ) -> None:
        """`is_gone(peer)` says whether it has left, and else has NIXL know it again.

        With `spreads_batches`, each of NIXL's threads posts a part of one over its own endpoint.
        """
        super().__init__(agent=agent)
        self._is_gone, self.is_wanted, self._spreads_batches = is_gone, is_wanted, spreads_batches
        # The watch reloads a peer, which must not rebuild descriptors that are being posted.
        self._locks = [RLock() for _ in range(64)]
        self.calls = _native_calls(self._agent.agent)

    def to_peer(self, remote: NixlRemoteBuffers) -> "NixlPeerTransport":
        return NixlPeerTransport(self, remote)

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
            handle.unproven = None
        except Exception as error:
            # A closed endpoint has dropped all that it held. But NIXL reports a spread batch as
            # failed when its first part does, and stops following the others.
            is_closed = isinstance(error, _bindings.nixlRemoteDisconnectError)
            never_began = isinstance(error, _bindings.nixlNotPostedError)
            if never_began or (is_closed and not self._spreads_batches):
                self._is_gone(handle.peer)
                return True
            # No proof. Once one write has failed, NIXL hides the others until it knows the
            # peer again. A backend's error it repeats for good.
            handle.unproven = handle.unproven or unprovable_write()
            if handle.unproven():
                return True
        return self._is_gone(handle.peer)

    def _lock_of(self, remote: NixlRemoteBuffers | None) -> RLock:
        return self._locks[hash(remote and remote.agent_name) % len(self._locks)]

    def noted(self, remote: NixlRemoteBuffers, handles: list[NixlHandle]) -> list[NixlHandle]:
        """Which of them will fail is not known yet, so they are all noted until they are done."""
        noted: list[Any] = OpenWrites.of_this_thread()
        noted[:] = [write for write in noted if not _is_done(*write.args)]
        for handle in handles:
            handle.peer, handle.unproven = remote.agent_name, None
            noted.append(partial(self.has_ended, handle))
        return handles


class NixlPeerTransport:
    max_writes = None

    def __init__(self, transport: ObservedNixlTransport, remote: NixlRemoteBuffers) -> None:
        self._transport, self._remote, self._agent = transport, remote, transport._agent

    def devices(self, source: Key, target: Key) -> Devices:
        return self._transport._registrations[source][2], self._remote.devices[target]

    def addresses(self, source: Key, target: Key) -> tuple[int, int]:
        return self._transport._registrations[source][0], self._remote.bases[target]

    def run(self, job: TransferJob) -> list[NixlHandle]:
        steps, lists = job.steps, {}
        for at, (writes, devices) in job.batches.items():
            lists[int(steps["writes"][at])] = sides = self._lists(writes, devices)
            if self._transport.calls:
                steps["source_list"][at], steps["target_list"][at] = map(_address_in, sides)
        actor, failed = self.actor(lists), None
        # NIXL has no timeout, so a frozen decode would keep this thread and the staging for good.
        while failed is None:
            failed = relay.run(steps, job.pack, actor, _LOOK_AT_REQUEST_S, may_nap=False)
            if not self._transport.is_wanted():
                break
        if failed == len(steps):
            return []
        cause = "its request has failed" if failed is None else relay.why_failed(steps[failed])
        why = Result(Status.FAILED, f"NIXL: {cause}")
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
