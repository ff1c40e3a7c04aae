"""The files of a rank's own tier: in the operator's folder, or else in memory with no name."""

import fcntl
import json
import logging
import os
import shutil
from contextlib import suppress
from typing import BinaryIO

from sgl_dsv4_pools.device.host_memory import create_file
from sgl_dsv4_pools.device.ranks import Ranks, free_bytes
from sgl_dsv4_pools.geometry.host_budget import GB, HostPlan, HostRank
from sgl_dsv4_pools.hicache.host_pools import DeviceBuffers
from sgl_dsv4_pools.hicache.node.folder import (
    INDEX,
    NEW_INDEX,
    PAGES,
    TierFolder,
    new_name,
    taken_bytes,
)
from sgl_dsv4_pools.hicache.node.index import Description, TierIndex, UnreadableIndex

logger = logging.getLogger(__name__)


class TierFiles:
    """Every rank has one. The first of those that share a host copy makes the files."""

    def __init__(
        self, host_dir: TierFolder | None, launch: TierFolder, model: str, rank: int
    ) -> None:
        self.host_dir, self.launch = host_dir, launch
        self._model, self._rank = model, rank
        self.why_unnamed: str | None = None  # though there is a host folder
        self._pages: BinaryIO | None = None
        self.name = ""
        self.old_author: str | None = None  # of the pages that it has taken over, if it has

    @property
    def is_named(self) -> bool:
        return self.host_dir is not None and self.why_unnamed is None

    @property
    def folder(self) -> TierFolder:
        return self.host_dir if self.host_dir and self.is_named else self.launch

    def reclaimable_bytes(self) -> int:
        orphans = self.host_dir.orphans() if self.host_dir else ()
        return sum(taken_bytes(pages) for _, pages in orphans)

    def open_pages(
        self, ranks: Ranks, share: int, plan: HostPlan, sizes: HostRank, buffers: DeviceBuffers
    ) -> int | None:
        """Every rank calls it. The first sharer gets the descriptor of the copy's memory."""
        self.close(keeps_files=False)  # of an attempt that failed
        self.old_author = None
        areas = sizes.areas(plan)
        entries = [[[b.name, b.layer, b.is_draft, b.rows.shape[1]] for b in g] for g in buffers]
        layout = [entries, plan.swa_page_blocks, [a.block_bytes for a in areas]]
        self._description = Description(
            *("", self._model, self._rank, json.loads(json.dumps(layout)), areas),
            *(sizes.region_bytes(plan), 0, sizes.device_pages, self.is_named),
        )
        if self.is_named:
            failure = ranks.attempt(lambda: None if share else self._take_over_or_create())
            if failure := failure or self._make_room(ranks):
                self.give_up_folder(failure)
        if not self.is_named and not share:
            self.name, self._pages = new_name(), _memory_file()
        return self._pages.fileno() if self._pages else None

    def give_up_folder(self, why: str) -> bool:
        """Whether there was one to give up."""
        if not self.is_named:
            return False
        logger.warning(
            "dsv4-pools: the host tier cannot lie in %s (%s), so it will not outlive this server",
            self.folder.path,
            why,
        )
        self.close(keeps_files=False)
        self.why_unnamed, self.old_author = why, None
        return True

    def old_index(self, name: str) -> TierIndex:
        """Of the tier that the first sharer has taken over. Its pages may have another size now."""
        with self.folder.open(name, INDEX, "r+b") as file:
            return TierIndex(file.fileno(), is_writable=True)

    def create_index(self) -> None:
        """Others find the tier from here on."""
        assert self._pages
        inode, folder, name = os.fstat(self._pages.fileno()).st_ino, self.folder, self.name
        description = self._description._replace(
            name=name, pages_inode=inode, keeps_tokens=self.is_named
        )
        if self.is_named:
            folder.file(name, NEW_INDEX).unlink(missing_ok=True)
            with folder.create(name, NEW_INDEX) as file:
                TierIndex.create(file.fileno(), description)
            folder.file(name, NEW_INDEX).replace(folder.file(name, INDEX))
        else:
            self._index = _memory_file()
            TierIndex.create(self._index.fileno(), description)
            folder.link(name, PAGES, self._pages)
            folder.link(name, INDEX, self._index)

    def abandon(self) -> None:
        """The tier stays in use with no index, so its memory must end with the server."""
        if self._pages:
            self.folder.delete(self.name)

    def close(self, keeps_files: bool = True) -> None:
        if self._pages is None:
            return
        if not self.is_named:
            self.launch.delete(self.name)
            with suppress(OSError):  # the last rank removes it
                self.launch.path.rmdir()
        elif not keeps_files:
            self.folder.delete(self.name, self._pages)
        self._pages.close()
        self._pages = None

    def _take_over_or_create(self) -> None:
        folder = self.folder
        for name in sorted(folder.names(), key=folder.last_used, reverse=True):
            if self._is_predecessor(name) and (pages := folder.locked_if_orphan(name)):
                self.name, self._pages = name, pages
                # From here on its pages may be overwritten, even if this start fails.
                old = self.old_index(name)
                self.old_author, old.head["author"] = old.author, b""
                break
        else:
            self.name = new_name()
            self._pages = folder.create(self.name, PAGES)
        fcntl.flock(self._pages, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _is_predecessor(self, name: str) -> bool:
        try:
            theirs, ours = self.folder.index_of(name).description, self._description
        except (OSError, UnreadableIndex) as error:
            if not isinstance(error, FileNotFoundError):  # a server that is starting has no index
                logger.warning("dsv4-pools host tier: %s cannot be used: %s", name, error)
            return False
        return (theirs.model, theirs.rank, theirs.layout) == (ours.model, ours.rank, ours.layout)

    def _make_room(self, ranks: Ranks) -> str | None:
        """One rank of each node deletes orphans until all of the node's new pages fit."""
        needed = 0
        if self._pages:
            new_pages_bytes = self._description.pages_bytes - taken_bytes(self._pages)
            needed = max(new_pages_bytes, 0) + self._description.index_bytes
        nodes, needs = zip(*ranks.all_gather_json([ranks.node, needed]), strict=True)
        needed = sum(size for node, size in zip(nodes, needs, strict=True) if node == ranks.node)

        def delete_orphans() -> None:
            folder = self.folder
            for name, pages in folder.orphans():
                if needed <= min(shutil.disk_usage(folder.path).free, free_bytes()):
                    break
                logger.info("dsv4-pools host tier: deleting %s to make room", name)
                folder.delete(name, pages)
            if needed > (free := shutil.disk_usage(folder.path).free):
                raise OSError(f"it has {free / GB:,.2f} GB free, and {needed / GB:,.2f} are needed")

        is_first = ranks.index == nodes.index(ranks.node)
        return ranks.attempt(delete_orphans if is_first else lambda: None)


def _memory_file() -> BinaryIO:
    return open(create_file().descriptor, "r+b", buffering=0)
