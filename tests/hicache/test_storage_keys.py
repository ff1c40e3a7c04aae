import re
from unittest.mock import Mock

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageExtraInfo, PoolTransfer

from sgl_dsv4_pools.hicache.storage import keys
from sgl_dsv4_pools.hicache.storage.keys import Author, KeyedBackend, Ownership
from sgl_dsv4_pools.hicache.storage.markers import FileMarker

OURS, THEIRS, KEY = Author("a" * 64, True), Author("b" * 64, True), "c" * 64


def opens_as_owner(ownership, author):
    ownership.check(author, may_write=True)
    return ownership.is_owner(author)


def test_of_two_that_race_for_a_store_one_owns_it(tmp_path):
    class Overtaken(FileMarker):
        def write(self, owner):
            assert opens_as_owner(Ownership(FileMarker(tmp_path / "marker")), THEIRS)
            super().write(owner)

    assert not opens_as_owner(Ownership(Overtaken(tmp_path / "marker")), OURS)


def test_a_store_that_cannot_be_read_is_not_ours_and_one_that_cannot_be_written_is(tmp_path):
    assert not opens_as_owner(Ownership(FileMarker(tmp_path)), OURS)
    unwritable = Ownership(FileMarker(tmp_path / "missing" / "marker"))
    assert opens_as_owner(unwritable, OURS)
    assert not opens_as_owner(unwritable, THEIRS)


def test_a_store_that_is_down_keeps_its_owner_and_a_lookup_waits_for_it_once(monkeypatch):
    monkeypatch.setattr(keys, "_PAUSE_A_CHECK", 0)
    monkeypatch.setattr(keys, "_SLOW_LOOKUP_S", 0)
    backend, marker = Mock(), Mock(read=Mock(side_effect=[OURS.name, OSError]))
    keyed = KeyedBackend(backend, marker, lambda: OURS)
    keyed.batch_exists([KEY])
    assert marker.read.call_count == 1
    keyed.batch_set([KEY])
    backend.batch_set.assert_called_once_with([KEY])


def test_every_key_of_a_call_changes_alike():
    backend, transfer = Mock(), PoolTransfer("swa", keys=[KEY])
    keyed = KeyedBackend(backend, Mock(read=lambda _: THEIRS.name), lambda: OURS)
    extra = HiCacheStorageExtraInfo([KEY], {"kv_event_metadata": {KEY: 1}, "request_id": "r"})
    keyed.batch_exists_v2([KEY], [transfer], extra_info=extra)
    ((key,), (theirs,)), more = backend.batch_exists_v2.call_args
    assert key != KEY and re.fullmatch("c{16}[0-9a-f]{48}", key)
    assert (theirs.keys, transfer.keys) == ([key], [KEY])
    wanted = HiCacheStorageExtraInfo([key], {"kv_event_metadata": {key: 1}, "request_id": "r"})
    assert more == {"extra_info": wanted}
