"""The record, kept in a store, of whose pages lie under SGLang's own keys.

A marker has the scope of the keys that it speaks for, so two models in one store each have one.
"""

import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import torch
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, PoolName, PoolTransfer

from sgl_dsv4_pools.compat import hicache, sglang_0_5
from sgl_dsv4_pools.hicache.storage.weight_names import name_of

_NAME = "dsv4-pools-owner"
_MAX_OWNER_BYTES = 64
_REPLICAS = 8  # Mooncake makes as many as it can, each in another segment
_RENEWAL_S = 60
_NUM_BITS = 32
_SOMEONE_ELSE = "someone else"


class Marker(Protocol):
    def read(self, asker: str) -> str | None:
        """The owner, or None if there is none. Raises if the store cannot say."""

    def write(self, owner: str) -> None:
        """Never over another owner's."""


def marker_of(controller: hicache.StorageController, key_kind: str) -> Marker:
    """`key_kind` sets apart the servers whose page hashes can never be the same."""
    backend = controller.storage_backend
    if isinstance(backend, HiCacheFile):
        files: hicache.HiCacheFile = backend
        scope = name_of([files.config_suffix, key_kind])
        return FileMarker(Path(files.file_path, f"{_NAME}-{scope:.16}"))
    if controller.storage_backend_type == "mooncake" and hasattr(backend, "store"):
        mooncake: hicache.MooncakeStore = backend
        # `put` and `get` go through the local buffer.
        if sglang_0_5.has_local_buffer(mooncake) and mooncake._replicate_config_cls:
            key = f"{mooncake.config_prefix}_{_NAME}_{mooncake.mla_suffix}_{key_kind}"
            return MooncakeMarker(mooncake, key)
    return PageMarker(controller, key_kind)


class FileMarker:
    """SGLang's evictors pass over a file that is not a page."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, asker: str) -> str | None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            return file.read(_MAX_OWNER_BYTES).decode(errors="replace")
        return None

    def write(self, owner: str) -> None:
        with suppress(FileExistsError):
            file = self._path.open("x")
            try:
                with file:
                    file.write(owner)
            except OSError:  # left empty by a full disk, it would name nobody for good
                self._path.unlink()
                raise


class MooncakeMarker:
    """Pinned against eviction. An object still goes with the servers that lend its memory.

    So it has replicas, and a spare that is put anew, to reach the segments that came later.
    """

    def __init__(self, backend: hicache.MooncakeStore, key: str) -> None:
        self._store, self._key, self._spare = backend.store, key, f"{key}_spare"
        self._config = backend._replicate_config_cls()
        self._config.replica_num = _REPLICAS
        with suppress(AttributeError):  # an older Mooncake; each read still renews its lease
            self._config.with_hard_pin = True
        self._renewed_at = -math.inf

    def read(self, asker: str) -> str | None:
        for key in (self._key, self._spare):
            if self._exists(key):
                if not (owner := self._store.get(key)):
                    raise OSError(f"Mooncake cannot read {key}")
                return owner[:_MAX_OWNER_BYTES].decode(errors="replace")
        return None

    def write(self, owner: str) -> None:
        if not self._exists(self._key):
            self._store.put(self._key, owner.encode(), self._config)
            self._renewed_at = -math.inf
        # Of two that race, the first to put wins, and only its name may reach the spare.
        if time.monotonic() > self._renewed_at + _RENEWAL_S and (won := self._store.get(self._key)):
            self._renewed_at = time.monotonic()
            with suppress(TypeError):  # an older Mooncake cannot remove what has a lease
                self._store.remove(self._spare, force=True)
            self._store.put(self._spare, won, self._config)

    def _exists(self, key: str) -> bool:
        if (code := self._store.is_exist(key)) < 0:
            raise OSError(f"Mooncake's error {code}")
        return bool(code)


class PageMarker:
    """For a backend that stores only pages: each bit of the owner's name is a key that exists.

    Any one page left of another name tells against the asker, so eviction must take about half
    of them to hide an owner. Of two that race, at most one finds itself alone.
    """

    def __init__(self, controller: hicache.StorageController, key_kind: str) -> None:
        self._backend: hicache.HiCacheStorage = controller.storage_backend
        self._pools, self._key_kind = controller.mem_pool_host.entry_map, key_kind
        smallest = (name for name in sorted(self._pools) if name.endswith("_indexer"))
        self._pool = next(smallest, PoolName.SWA)
        self._found_alone: str | None = None

    def read(self, asker: str) -> str | None:
        is_whole = self._exist(self._keys(asker))
        if is_whole and asker == self._found_alone:
            return asker
        if any(self._exist([key]) for key in self._keys(asker, flipped=True)):
            return _SOMEONE_ELSE
        self._found_alone = asker if is_whole else None
        return self._found_alone

    def write(self, owner: str) -> None:
        """The pages hold whatever lies in the pool's first slots, and are never read."""
        if owner == _SOMEONE_ELSE:
            return
        anchor = self._pools[PoolName.KV].host_pool
        slots = torch.arange(anchor.page_size, device="cpu")
        for key in self._keys(owner):
            self._backend.batch_set_v2([PoolTransfer(self._pool, slots, keys=[key])])
            if self._backend.batch_set_v1([key], slots) is None:  # it has the older call alone
                self._backend.batch_set([key], [anchor.get_dummy_flat_data_page()])

    def _keys(self, owner: str, flipped: bool = False) -> list[str]:
        bits = ~int(owner, 16) if flipped else int(owner, 16)
        return [name_of([_NAME, self._key_kind, at, bits >> at & 1]) for at in range(_NUM_BITS)]

    def _exist(self, keys: list[str]) -> bool:
        found = self._backend.batch_exists_v2(keys, [PoolTransfer(self._pool, keys=keys)])
        return found.kv_hit_pages == len(keys)
