"""Our control messages, from a decode rank to a prefill rank that has the plugin.

Each is the frames [TAG, kind, "host:port" of the decode rank, ...]. The address stands
apart so that a body which cannot be read is still held against its sender.
"""

import json
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.sharding import WHOLE, PageShard
from sgl_dsv4_pools.protocol.description import Description, HandshakeError, parse_message, shown
from sgl_dsv4_pools.protocol.offers import Offer, decode_offer, encode_offer
from sgl_dsv4_pools.protocol.weights import WeightDigests

TAG = b"DSV4_POOLS"
_HELLO, _REFUSE, _LENGTH = b"hello", b"refuse", b"length"

Address = tuple[str, int]
# A refusal that decode answers by registering again.
UNKNOWN_DECODE = "prefill has no registration from this decode rank"


class Bounds(NamedTuple):
    """How many items a decode rank's buffers hold. None or empty where it is not known."""

    kv_pages: int | None = None
    state_items: Sequence[int] = ()
    aux_rows: int | None = None


class Hello(NamedTuple):
    """Sent before SGLang's own registration, and again when the weights have changed."""

    sender: Address
    description: Description
    bounds: Bounds
    weights: WeightDigests = MappingProxyType({})  # empty where they are not to be checked
    offer: Offer | None = None
    shard: PageShard = WHOLE  # of the c4 pages; the bounds count all shards'


class Refusal(NamedTuple):
    """Decode will not take this room; with no room, its hello could not be read."""

    sender: Address
    room: int | None
    reason: str


class PromptLength(NamedTuple):
    """Sent just before a room's pages, to a prefill that says that it checks lengths."""

    sender: Address
    room: int
    tokens: int


def encode_hello(hello: Hello) -> list[bytes]:
    shard = {"shard": hello.shard} if hello.shard != WHOLE else {}
    bounds = json.dumps(hello.bounds._asdict() | shard).encode()
    # Frames of their own, which older releases pass over.
    more = [json.dumps(dict(hello.weights)).encode()] if hello.weights or hello.offer else []
    more += [encode_offer(hello.offer)] if hello.offer else []
    return [TAG, _HELLO, _address_frame(hello.sender), hello.description.encode(), bounds, *more]


def encode_refusal(refusal: Refusal) -> list[bytes]:
    body = json.dumps({"room": refusal.room, "reason": refusal.reason[:2000]}).encode()
    return [TAG, _REFUSE, _address_frame(refusal.sender), body]


def encode_length(length: PromptLength) -> list[bytes]:
    body = json.dumps({"room": length.room, "tokens": length.tokens}).encode()
    return [TAG, _LENGTH, _address_frame(length.sender), body]


def decode(frames: Sequence[bytes]) -> Hello | Refusal | PromptLength:
    """Raises `HandshakeError` for a message that must be dropped."""
    if len(frames) < 3 or frames[1] not in (_HELLO, _REFUSE, _LENGTH):
        raise HandshakeError("a dsv4-pools message is cut short or of an unknown kind")
    host, _, port = frames[2][:300].decode("ascii", "replace").rpartition(":")
    if not (host and port.isdecimal()):
        raise HandshakeError("a dsv4-pools message names no sender")
    sender, bodies = (shown(host), int(port)), [*frames[3:], b"", b""]
    if frames[1] == _REFUSE:
        body = parse_message(bodies[0])
        return Refusal(sender, _count(body.get("room")), shown(body.get("reason"), 2000))
    if frames[1] == _LENGTH:
        body = parse_message(bodies[0])
        return PromptLength(sender, _count(body.get("room")), _count(body.get("tokens")))
    try:
        description, bounds = Description.decode(bodies[0]), parse_message(bodies[1])
        shard = _shard(bounds.get("shard", list(WHOLE)))
        digests = decode_weights(frames[5]) if len(frames) > 5 else {}
        offer = decode_offer(frames[6]) if len(frames) > 6 else None
        return Hello(sender, description, _bounds(bounds), digests, offer, shard)
    except HandshakeError as error:
        return Refusal(sender, None, f"prefill cannot pair with this decode: {error}.")


def decode_weights(body: bytes) -> WeightDigests:
    return {name: _count(digest) for name, digest in parse_message(body).items()}


def _address_frame(address: Address) -> bytes:
    return f"{address[0]}:{address[1]}".encode()


def _bounds(body: dict[str, Any]) -> Bounds:
    pages, state = body.get("kv_pages"), body.get("state_items")
    if not isinstance(state, list):
        raise HandshakeError("its handshake lacks the buffer sizes")
    return Bounds(
        None if pages is None else _count(pages),
        tuple(map(_count, state)),
        _count(body.get("aux_rows")),
    )


def _shard(value: object) -> PageShard:
    if not (isinstance(value, list) and len(value) == 2 and _count(value[0]) < _count(value[1])):
        raise HandshakeError(f"its handshake has {shown(value, 40)} where a rank's shard belongs")
    return PageShard(*value)


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise HandshakeError(f"its handshake has {shown(value, 40)} where a count belongs")
    return value
