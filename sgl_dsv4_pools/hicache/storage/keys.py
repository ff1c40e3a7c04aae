"""The keys of a server's pages in a store: SGLang's for the store's owner, and others for the rest.

The owner is the first weights and cache format to open the store. Objects are never changed.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolTransfer

from sgl_dsv4_pools.hicache.storage.markers import Marker

logger = logging.getLogger(__name__)

_PAUSE_A_CHECK = 20  # times its duration, so that a slow or hung store is not asked twice as much
_MAX_PAUSE_S = 60
_SLOW_LOOKUP_S = 1  # Mooncake takes 4 s to find that its master is gone
_EVENT_DIGITS = 16  # of a key, which some backends publish as the page's id in KV events
_BY_KEY = ("kv_event_metadata", "storage_key_to_event_hash")


class Author(NamedTuple):
    """What wrote the pages that a server has in its cache."""

    name: str
    may_own: bool  # it is one set of weights, which another server could load


class Ownership:
    """Who owns one store. It is asked again as we go, since a marker can be cleared or lost."""

    def __init__(self, marker: Marker) -> None:
        self._marker = marker
        self._owner: str | None = None
        self._next_checks: dict[tuple[str, bool], float] = {}
        self._said: tuple[str, bool] | None = None

    def is_owner(self, author: Author) -> bool:
        return author.may_own and author.name == self._owner

    def check(self, author: Author, may_write: bool) -> None:
        """Lookups and reads do not write, as a backend expects writes from one thread."""
        began, kind = time.monotonic(), (author.name, may_write)
        if not author.may_own or began < self._next_checks.get(kind, began):
            return
        try:
            self._ask_marker(author.name, may_write)
        except Exception as error:  # any backend's; what we last knew still holds
            logger.debug("dsv4-pools storage: the store's owner cannot be checked (%s)", error)
        ended = time.monotonic()
        self._next_checks[kind] = ended + min(_PAUSE_A_CHECK * (ended - began), _MAX_PAUSE_S)
        is_owner = self.is_owner(author)
        if self._said != (author.name, is_owner):
            self._said = (author.name, is_owner)
            keys = "SGLang's keys" if is_owner else "keys of their own"
            logger.info("dsv4-pools storage: weights and format %.12s use %s", author.name, keys)

    def check_again(self) -> None:
        self._next_checks.clear()

    def _ask_marker(self, name: str, may_write: bool) -> None:
        found = self._marker.read(name)
        if found is not None:
            self._owner = found
        elif self._owner is None:
            self._owner = name  # even if the store is read-only
        if may_write:
            self._marker.write(self._owner)
            if found is None and (winner := self._marker.read(name)) is not None:
                self._owner = winner


class KeyedBackend:
    """Stands before a backend. Its calls to itself do not come this way, so keys change once."""

    def __init__(self, backend: Any, marker: Marker, author: Callable[[], Author]) -> None:
        self._backend, self._author, self._ownership = backend, author, Ownership(marker)
        self._last_author = author()
        self._ownership.check(self._last_author, may_write=True)

    @classmethod
    def around(cls, backend: Any, marker: Marker, author: Callable[[], Author]) -> "KeyedBackend":
        """SGLang tests its backend's class, and names it in replies."""
        theirs = type(backend)
        alike = type(theirs.__name__, (cls,), {"__class__": property(lambda _: theirs)})
        return alike(backend, marker, author)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._backend, name)
        if name.startswith("batch_exists"):
            return partial(self._look_up, found)
        if name.startswith("batch_"):
            return partial(self._move, found, name.startswith("batch_set"))
        return found

    def clear(self) -> object:
        """The store keeps its owner, as other servers may be writing under SGLang's keys."""
        result = self._backend.clear()
        self._ownership.check_again()
        self._ownership.check(self._author(), may_write=True)
        return result

    def _look_up(self, method: Callable[..., object], /, *args: Any, **more: Any) -> object:
        """A request waits for this, so a store that is down is not asked for its owner too."""
        author, began = self._author(), time.monotonic()
        if author != self._last_author:
            self._last_author = author
            self._ownership.check(author, may_write=False)
        found = self._call(method, author, args, more)
        if time.monotonic() - began < _SLOW_LOOKUP_S:
            self._ownership.check(author, may_write=False)
        return found

    def _move(
        self, method: Callable[..., object], writes: bool, /, *args: Any, **more: Any
    ) -> object:
        author = self._author()
        self._ownership.check(author, may_write=writes)
        return self._call(method, author, args, more)

    def _call(
        self,
        method: Callable[..., object],
        author: Author,
        args: Sequence[object],
        more: Mapping[str, object],
    ) -> object:
        if self._ownership.is_owner(author):
            return method(*args, **more)
        return method(
            *(_rekeyed(value, author.name) for value in args),
            **{name: _rekeyed(value, author.name) for name, value in more.items()},
        )


def _rekeyed(value: Any, author: str) -> Any:
    """An argument of a backend's batch call. A key stays 64 hex digits."""
    if isinstance(value, str):
        digest = hashlib.sha256(f"{author}{value}".encode()).hexdigest()
        return value[:_EVENT_DIGITS] + digest[_EVENT_DIGITS:]
    if isinstance(value, list):
        return [_rekeyed(item, author) for item in value]
    if isinstance(value, PoolTransfer):
        return replace(value, keys=_rekeyed(value.keys, author))
    if isinstance(value, HiCacheStorageExtraInfo):
        extra = value.extra_info and dict(value.extra_info)
        for name in _BY_KEY:
            if extra and extra.get(name):
                extra[name] = {_rekeyed(key, author): item for key, item in extra[name].items()}
        return replace(value, prefix_keys=_rekeyed(value.prefix_keys, author), extra_info=extra)
    return value
