"""Decode's offer of its pools to a prefill that can map them."""

import struct
from typing import NamedTuple

IPC, FABRIC = 1, 2  # kinds of handle: for one machine, and for one NVLink domain
HANDLE_BYTES, NONCE_BYTES = 64, 16
MAX_ALLOCATIONS = 4096
_VERSION = 1
_HEAD = struct.Struct(f"<BB16s16s{NONCE_BYTES}sQ")
_ALLOCATION = struct.Struct(f"<QQ{HANDLE_BYTES}s")


class Allocation(NamedTuple):
    address: int
    size: int
    handle: bytes


class Offer(NamedTuple):
    kind: int
    machine: bytes  # its boot id
    gpu: bytes  # its UUID
    nonce: bytes
    probe: int  # the address of the nonce, with room for a copy of it
    allocations: tuple[Allocation, ...]

    def find(self, address: int) -> Allocation | None:
        return next((a for a in self.allocations if 0 <= address - a.address < a.size), None)


def encode_offer(offer: Offer) -> bytes:
    allocations = (_ALLOCATION.pack(*allocation) for allocation in offer.allocations)
    return _HEAD.pack(_VERSION, *offer[:-1]) + b"".join(allocations)


def decode_offer(frame: bytes) -> Offer | None:
    """None for one that this release cannot use, as the pages can go another way."""
    count, rest = divmod(len(frame) - _HEAD.size, _ALLOCATION.size)
    if rest or not 0 < count <= MAX_ALLOCATIONS:
        return None
    version, kind, machine, gpu, nonce, probe = _HEAD.unpack_from(frame)
    if version != _VERSION or kind not in (IPC, FABRIC):
        return None
    rows = _ALLOCATION.iter_unpack(frame[_HEAD.size :])
    return Offer(kind, machine, gpu, nonce, probe, tuple(map(Allocation._make, rows)))
