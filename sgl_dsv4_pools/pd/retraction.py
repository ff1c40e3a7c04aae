"""A retracted request goes back to prefill, which may still be finishing its first handoff."""

import hashlib

# Any prefill DP size in use divides this, and SGLang picks the rank by the room's remainder.
_DP_SIZES = 2**8 * 3**3 * 5 * 7 * 11 * 13


def next_room(room: int) -> int:
    """The same on every rank of a decode, and served by the same prefill DP rank."""
    mixed = int.from_bytes(hashlib.blake2b(str(room).encode(), digest_size=8).digest(), "little")
    return (1 + mixed % (2**63 // _DP_SIZES - 1)) * _DP_SIZES + room % _DP_SIZES
