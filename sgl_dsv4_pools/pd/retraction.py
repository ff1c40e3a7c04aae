"""A retracted request goes back to prefill, which may still be finishing its first handoff."""

import hashlib


def next_room(room: int) -> int:
    """The same on every rank of a decode. SGLang takes 0 for no room, and stores 63 bits."""
    mixed = int.from_bytes(hashlib.blake2b(str(room).encode(), digest_size=8).digest(), "little")
    return 1 + mixed % (2**63 - 1)
