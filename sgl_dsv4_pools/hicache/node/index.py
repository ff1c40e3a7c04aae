"""The index of one host tier: which page each block holds, in memory that other processes map.

Only the tier's own ranks write to it, and nobody takes a lock. A block's row is cleared before
the block is reused, and filled in only once its bytes have landed. So a reader that finds a row
unchanged after its copy has the bytes that the row names. docs/host-files.md gives the format.
"""

import json
import math
import mmap
import os
import time
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from sgl_dsv4_pools.geometry.host_budget import Area
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.hicache.host_pools import HostIds
from sgl_dsv4_pools.hicache.node.hashes import Keys

MAGIC, VERSION = b"dsv4tier", 1
MAX_ASKS, MAX_COMMANDS, NAMESPACE_BYTES = 256, 1024, 256
NOT_FOUND = -1
_HEAD = np.dtype(
    [
        ("magic", "S8"),
        ("version", "<i8"),
        ("heartbeat", "<f8"),  # seconds since 1970
        ("steps", "<i8"),
        ("is_busy", "<i8"),
        ("asks_version", "<i8"),
        ("author", "S64"),
        ("description", f"S{(1 << 16) - 112}"),
    ]
)
_WAYS = 8  # with two buckets a block, fewer than one key in 10^7 finds its bucket full
_HINTS_A_DEVICE_PAGE = 8


class Description(NamedTuple):
    """What stays the same while a tier is in use."""

    name: str  # of its files
    model: str
    rank: int
    layout: object  # what lies where in a block. Tiers with equal layouts can share pages.
    areas: list[Area]
    pages_bytes: int
    pages_inode: int
    device_pages: int
    keeps_tokens: bool

    @property
    def num_blocks(self) -> int:
        return sum(area.blocks for area in self.areas)

    @property
    def index_bytes(self) -> int:
        return sum(np.dtype(kind).itemsize * math.prod(shape) for kind, shape in self.arrays())

    def arrays(self) -> list[tuple[Any, tuple[int, ...]]]:
        blocks = self.num_blocks
        described = blocks if self.keeps_tokens else 0
        return [
            (_HEAD, (1,)),
            ("<i8", (blocks, 3)),
            ("<i4", (2 * blocks, _WAYS)),
            ("<i8", (described, 2)),
            (f"S{NAMESPACE_BYTES}", (described,)),
            ("<u4", (described, LOGICAL_PAGE_TOKENS + 2)),  # a whole number of 8-byte words
            ("<i8", (_HINTS_A_DEVICE_PAGE * self.device_pages,)),
            ("<i8", (MAX_ASKS, 3)),
            ("<i8", (MAX_ASKS,)),
            ("<i8", (2, 1 + MAX_COMMANDS, 4)),
        ]

    def spans(self, blocks: HostIds) -> tuple[HostIds, HostIds]:
        """Each block's offset in the pages, and its bytes."""
        firsts = np.cumsum([0, *(area.blocks for area in self.areas)])
        area = np.searchsorted(firsts, blocks, "right") - 1
        starts, _, sizes = np.array(self.areas)[area].T
        return starts + (blocks - firsts[area]) * sizes, sizes


class UnreadableIndex(ValueError):
    pass


class Found(NamedTuple):
    """Blocks, with their rows as they were when they were looked up."""

    blocks: HostIds
    rows: npt.NDArray[np.int64]


class TierIndex:
    def __init__(self, descriptor: int, is_writable: bool = False) -> None:
        self.description = _read_description(descriptor)
        size = self.description.index_bytes
        if os.fstat(descriptor).st_size != size:
            raise UnreadableIndex("it is cut short")
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        self._memory, arrays, offset = mmap.mmap(descriptor, size, access=access), [], 0
        for kind, shape in self.description.arrays():
            arrays.append(
                np.frombuffer(self._memory, kind, math.prod(shape), offset).reshape(shape)
            )
            offset += arrays[-1].nbytes
        self.head = arrays[0][0]
        # By block: its key, and a serial number that is 0 while it holds nothing.
        self.rows = arrays[1]
        self._buckets = arrays[2]  # by key: the blocks that may hold it, counted from 1
        # By block, for a restart: the key before it, the namespace of a first page, its tokens.
        self.parents, self.namespaces, self.tokens = arrays[3:6]
        self._hints, self.asks, self.answers, self.commands = arrays[6:]

    @classmethod
    def create(cls, descriptor: int, description: Description) -> "TierIndex":
        os.posix_fallocate(descriptor, 0, description.index_bytes)
        text = json.dumps(description._asdict(), separators=(",", ":")).encode()
        head = np.array([(MAGIC, VERSION, time.time(), 0, 0, 0, b"", text)], _HEAD)
        os.pwrite(descriptor, head.tobytes(), 0)
        return cls(descriptor, is_writable=True)

    @property
    def is_whole(self) -> bool:
        """A look at a file that has been cut short would kill this process."""
        return self._memory.size() == len(self._memory)

    @property
    def author(self) -> str:
        """The name of the weights and format that made its pages. Empty if none may be read."""
        return self.head["author"].decode("ascii", "replace")

    def find(self, keys: Keys) -> HostIds:
        """The block of each key, or `NOT_FOUND`."""
        candidates = self._buckets[self._bucket_of(keys)] - 1
        rows = self.rows.take(candidates, 0, mode="clip")
        is_it = (rows[..., 0] == keys[:, :1]) & (rows[..., 1] == keys[:, 1:]) & (rows[..., 2] > 0)
        return np.where(is_it, candidates, NOT_FOUND).max(1).astype(np.int64)

    def find_all(self, keys: Keys) -> Found | None:
        blocks = self.find(keys)
        rows = self.rows.take(blocks, 0, mode="clip")
        has_all = (blocks >= 0).all() and (rows[:, :2] == keys).all() and (rows[:, 2] > 0).all()
        return Found(blocks, rows) if has_all else None

    def is_unchanged(self, found: Found) -> bool:
        return np.array_equal(self.rows[found.blocks], found.rows)

    def publish(self, blocks: HostIds, keys: Keys, serial: int) -> None:
        """For blocks whose rows are clear. `serial` must exceed every earlier one."""
        self.rows[blocks, :2], self.rows[blocks, 2] = keys, serial
        buckets = self._bucket_of(keys)
        # A bucket only names candidates, so a cleared block need not be taken out of it.
        while len(blocks):
            held = self._buckets[buckets] - 1
            rows = self.rows[held]
            is_used = (held >= 0) & (rows[..., 2] > 0) & (self._bucket_of(rows) == buckets[:, None])
            to_place = ~(held == blocks[:, None]).any(1) & ~is_used.all(1)
            blocks, buckets = blocks[to_place], buckets[to_place]
            self._buckets[buckets, is_used[to_place].argmin(1)] = blocks + 1

    def withdraw(self, blocks: HostIds | slice) -> None:
        self.rows[blocks] = 0

    def hint(self, keys: Keys) -> None:
        """That a prompt which ends with this page is on the GPU. Later hints overwrite it."""
        self._hints[keys % len(self._hints)] = keys[:, :1]

    def are_hinted(self, keys: Keys) -> npt.NDArray[np.bool_]:
        return (self._hints[keys % len(self._hints)] == keys[:, :1]).any(1)

    def _bucket_of(self, keys: Keys) -> HostIds:
        return keys[..., 0] % len(self._buckets)


def _read_description(descriptor: int) -> Description:
    try:
        head = np.frombuffer(os.pread(descriptor, _HEAD.itemsize, 0), _HEAD, 1)[0]
    except ValueError:
        raise UnreadableIndex("it is cut short") from None
    if head["magic"] != MAGIC:
        raise UnreadableIndex("it is not an index")
    if head["version"] != VERSION:
        raise UnreadableIndex(f"its format has version {head['version']}, and ours is {VERSION}")
    try:
        description = Description(**json.loads(head["description"]))
        return description._replace(areas=[Area(*area) for area in description.areas])
    except (TypeError, ValueError):
        raise UnreadableIndex("its description is damaged") from None
