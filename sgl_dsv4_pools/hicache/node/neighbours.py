"""The other tiers of this node, and copying blocks from them."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from sgl_dsv4_pools.hicache.host_pools import HostIds
from sgl_dsv4_pools.hicache.node.folder import INDEX, PAGES, TierFolder
from sgl_dsv4_pools.hicache.node.index import TierIndex, UnreadableIndex

logger = logging.getLogger(__name__)

HEARTBEAT_S, SILENT_AFTER_S = 0.1, 1.0
_STUCK_AFTER_S = 10.0  # longer than a healthy step
# DP ranks wait for each other, so a neighbour counts as stuck only once this rank has moved on.
STUCK_AFTER_OWN_STEPS = 4
_SWEEP_EVERY_S = 60
_BLOCKS_A_READ = 64


def id_of(name: str) -> int:
    return int(name[-15:], 16)


class Read(NamedTuple):
    """Consecutive blocks of a neighbour, and the rows of ours that they go to."""

    offset: int
    rows: list[npt.NDArray[np.uint8]]


class _Sighting(NamedTuple):
    """When a neighbour's scheduler was first seen in a step."""

    step: int
    seconds: float
    own_step: int


class Neighbour:
    def __init__(self, folder: TierFolder, name: str) -> None:
        self.index, self.id = folder.index_of(name), id_of(name)
        # Read and not mapped: a mapping takes page tables, and faults if the file is cut short.
        self._pages = folder.open(name, PAGES)
        if os.fstat(self._pages.fileno()).st_ino != self.index.description.pages_inode:
            raise UnreadableIndex("it is of other pages")
        self.is_live = False  # its process runs, so it may answer
        self.stuck_at_step: int | None = None  # it is not asked while it stays there
        self._sighting: _Sighting | None = None

    def check_progress(self, own_step: int) -> None:
        """So that no request has to find out, by waiting, that its scheduler is paused or stuck."""
        first, now = self._sighting, time.monotonic()
        step = int(self.index.head["steps"])
        if first is None or first.step != step:
            self._sighting = _Sighting(step, now, own_step)
        elif (
            now - first.seconds > _STUCK_AFTER_S
            and own_step - first.own_step >= STUCK_AFTER_OWN_STEPS
        ):
            self.stuck_at_step = step

    def reads(self, blocks: HostIds, rows: Sequence[npt.NDArray[np.uint8]]) -> list[Read]:
        offsets, sizes = (column.tolist() for column in self.index.description.spans(blocks))
        reads: list[Read] = []
        end = None
        for at in np.argsort(blocks).tolist():
            if offsets[at] != end or len(reads[-1].rows) == _BLOCKS_A_READ:
                reads.append(Read(offsets[at], []))
            reads[-1].rows.append(rows[at])
            end = offsets[at] + sizes[at]
        return reads

    def copy(self, reads: Sequence[Read]) -> bool:
        """Whether it got every byte. They may have changed meanwhile."""
        descriptor = self._pages.fileno()
        return all(
            os.preadv(descriptor, rows, offset) == sum(map(len, rows))  # type: ignore[arg-type]
            for offset, rows in reads
        )


class Neighbourhood:
    """A thread finds the tiers that come and go, and shows them that this one is alive."""

    def __init__(
        self, own: TierIndex, host_dir: TierFolder | None, launch: TierFolder, is_reading: bool
    ) -> None:
        self._own, self._host_dir, self._is_reading = own, host_dir, is_reading
        self._folders = [host_dir, launch] if host_dir else [launch]
        self.neighbours: list[Neighbour] = []  # replaced as a whole
        self._known: dict[tuple[str, int], Neighbour | None] = {}  # by name and the index's inode
        self._listed_at: list[int | None] = []
        self._is_closed = threading.Event()
        self._look()
        self._thread = threading.Thread(target=self._watch, name="dsv4-neighbours", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()
        self._own.head["heartbeat"] = time.time() - SILENT_AFTER_S

    def _watch(self) -> None:
        next_sweep = 0.0
        while not self._is_closed.wait(HEARTBEAT_S):
            try:
                self._look()
                if self._host_dir and time.monotonic() > next_sweep:
                    next_sweep = time.monotonic() + _SWEEP_EVERY_S
                    self._host_dir.delete_old_orphans()
            except OSError as error:
                logger.warning("dsv4-pools host tier: cannot look for neighbours: %s", error)
                self._is_closed.wait(_SWEEP_EVERY_S)

    def _look(self) -> None:
        now = self._own.head["heartbeat"] = time.time()
        changed_at = [_changed_at(folder) for folder in self._folders]
        # A folder's time is coarse, so a recent change may hide a second one.
        is_recent = any(at and now - at / 1e9 < SILENT_AFTER_S for at in changed_at)
        if self._is_reading and (changed_at != self._listed_at or is_recent):
            self._listed_at = changed_at
            self._list()
        self.neighbours = [each for each in self._known.values() if each and each.index.is_whole]
        for neighbour in self.neighbours:
            neighbour.is_live = now - neighbour.index.head["heartbeat"] < SILENT_AFTER_S
            neighbour.check_progress(int(self._own.head["steps"]))

    def _list(self) -> None:
        known = {}
        for folder in self._folders:
            for name in folder.names() - {self._own.description.name}:
                try:
                    key = name, folder.file(name, INDEX).stat().st_ino
                except OSError:  # it is still starting, or its process has ended
                    continue
                known[key] = self._known[key] if key in self._known else self._meet(folder, name)
        self._known = known

    def _meet(self, folder: TierFolder, name: str) -> Neighbour | None:
        try:
            neighbour = Neighbour(folder, name)
        except (OSError, ValueError) as error:
            logger.warning("dsv4-pools host tier: %s cannot be read: %s", name, error)
            return None
        if neighbour.index.description.layout != self._own.description.layout:
            logger.info("dsv4-pools host tier: %s has another model or cache format", name)
            return None
        return neighbour


def _changed_at(folder: TierFolder) -> int | None:
    try:
        return folder.path.stat().st_mtime_ns
    except FileNotFoundError:
        return None
