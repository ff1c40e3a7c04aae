"""The folder in which tiers find each other. Each has a file of pages and a file for its index.

The ranks of a tier hold a shared lock on its pages. A tier that nobody has locked is an orphan:
its server has ended. It can still be read, taken over by a new server, or deleted.
"""

import contextlib
import fcntl
import logging
import math
import os
import secrets
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from sgl_dsv4_pools.device.host_memory import NAME
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.hicache.node.index import TierIndex, UnreadableIndex

logger = logging.getLogger(__name__)

PAGES, INDEX, NEW_INDEX = ".pages", ".index", ".new"
KEEP_ORPHANS_S = 3600
_NAME_BYTES = 8
_LOCK_TRIES, _LOCK_PAUSE_S = 3, 0.005
_SECTOR_BYTES = 512  # of `st_blocks`


def new_name() -> str:
    return f"{NAME}-{secrets.token_hex(_NAME_BYTES)}"


class TierFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def given(cls, path: Path, flag: str) -> "TierFolder":
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            raise ConfigError(f"{flag} {path}: {error.strerror}. Name a writable folder.") from None
        real = path.resolve()
        mounts = (m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint))
        kind = sorted(mounts, key=lambda mount: len(mount.mountpoint))[-1].fstype
        if kind != "tmpfs":
            raise ConfigError(
                f"{flag} {path} is on {kind}, and a GPU can use only memory. Name a folder on a "
                "tmpfs, such as /dev/shm."
            )
        return cls(real)

    @classmethod
    def of_this_launch(cls) -> "TierFolder":
        """For links to tiers that have no file. A node's schedulers have one parent."""
        parent = psutil.Process(os.getppid())
        name = f"dsv4-pools-ranks-{parent.pid}-{round(parent.create_time())}"
        return cls(Path(tempfile.gettempdir(), name))

    def names(self) -> set[str]:
        files = self.path.glob(f"{NAME}-{'[0-9a-f]' * 2 * _NAME_BYTES}.*")
        return {file.stem for file in files if file.suffix in (PAGES, INDEX, NEW_INDEX)}

    def file(self, name: str, suffix: str) -> Path:
        return self.path / (name + suffix)

    def open(self, name: str, suffix: str, mode: str = "rb") -> BinaryIO:
        """Pages that another user could have written must not reach the model."""
        path = self.file(name, suffix)
        _require_private(path.stat())  # before, as opening a pipe would block
        file = path.open(mode, buffering=0)
        _require_private(os.fstat(file.fileno()))
        return file  # type: ignore[return-value]

    def create(self, name: str, suffix: str) -> BinaryIO:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        return open(os.open(self.file(name, suffix), flags, 0o600), "r+b", buffering=0)

    def link(self, name: str, suffix: str, file: BinaryIO) -> None:
        self.path.mkdir(0o700, exist_ok=True)
        if self.path.lstat().st_uid != os.geteuid():
            raise PermissionError(f"{self.path} belongs to another user")
        self.file(name, suffix).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")

    def index_of(self, name: str, is_writable: bool = False) -> TierIndex:
        with self.open(name, INDEX, "r+b" if is_writable else "rb") as file:
            index = TierIndex(file.fileno(), is_writable)
        pages, described = self.file(name, PAGES).stat(), index.description
        if (described.name, described.pages_inode) != (name, pages.st_ino):
            raise UnreadableIndex("it is of other pages")
        if described.pages_bytes != pages.st_size:
            raise UnreadableIndex("its pages are cut short")
        return index

    def locked_if_orphan(self, name: str) -> BinaryIO | None:
        """Its pages, which nobody else can take until they are closed."""
        with contextlib.suppress(OSError):
            pages = self.open(name, PAGES, "r+b")
            for _ in range(_LOCK_TRIES):  # another rank may be making this same test
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(pages, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return pages
                time.sleep(_LOCK_PAUSE_S)
            pages.close()
        return None

    def orphans(self, used_before: float = math.inf) -> Iterator[tuple[str, BinaryIO]]:
        """The oldest first, each with its locked pages."""
        for used_at, name in sorted((self.last_used(name), name) for name in self.names()):
            if used_at < used_before and (pages := self.locked_if_orphan(name)):
                with pages:
                    yield name, pages

    def last_used(self, name: str) -> float:
        with contextlib.suppress(OSError, UnreadableIndex):
            return float(self.index_of(name).head["heartbeat"])
        with contextlib.suppress(OSError):
            return self.file(name, PAGES).stat().st_mtime
        return 0

    def delete(self, name: str, pages: BinaryIO | None = None) -> None:
        for suffix in (INDEX, NEW_INDEX, PAGES):
            self.file(name, suffix).unlink(missing_ok=True)
        if pages:
            pages.truncate(0)  # or the memory would stay taken while a reader has it open

    def delete_old_orphans(self) -> None:
        for name in self.names():
            if not self.file(name, PAGES).exists():
                with contextlib.suppress(PermissionError):
                    self.delete(name)
        for name, pages in self.orphans(used_before=time.time() - KEEP_ORPHANS_S):
            logger.info("dsv4-pools host tier: deleting %s, which is an hour old", name)
            self.delete(name, pages)


def taken_bytes(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_blocks * _SECTOR_BYTES


def _require_private(found: os.stat_result) -> None:
    if not stat.S_ISREG(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise PermissionError("it is not a file of this user alone")
