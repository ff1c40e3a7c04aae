"""A store serves pages only to the weights and the cache format that wrote them."""

import pytest
from support.connectors import on_all
from support.host import start_ranks
from support.storage import PROMPTS, on_files
from support.storage_ranks import checkpoint

from sgl_dsv4_pools.geometry.model import ModelShape

FIRST, SECOND, THIRD = PROMPTS
HIT, STOCK = 1536, None
RIG = {"rank_class": "support.storage_ranks:StoringRank", "shape": ModelShape((0, 4))}


@pytest.fixture
def server(cleanup, tmp_path):
    """Starts ranks on the one store, and gives a function that calls them all."""

    def start(count=1, flags=None):
        files, variables = on_files(tmp_path)
        more = {"flags": flags or files, "variables": variables}
        ranks = start_ranks(cleanup, tmp_path, count, **more, **RIG)

        def call(method, *args):
            first, *others = on_all(ranks, method, *args)
            assert all(other == first for other in others)
            return first

        return call

    return start


@pytest.fixture
def old(tmp_path):
    return checkpoint(tmp_path)


@pytest.fixture
def new(tmp_path):
    return checkpoint(tmp_path, expert=2)


def hits_after_restart(call, path, prompt=FIRST):
    call("restart", path)
    return call("hits", prompt)


@pytest.mark.parametrize("marker", ["file", "pages"])
def test_the_first_checkpoint_shares_with_stock_and_others_keep_apart(server, old, new, marker):
    call = server()
    if marker == "pages":
        call("mark_with_pages")
    assert [hits_after_restart(call, path) for path in (STOCK, old)] == [0, HIT]
    assert call("hits", SECOND) == 0
    assert call("backend_seen_by_sglang") == ("HiCacheFile", "sglang.srt.mem_cache.hicache_storage")
    assert [hits_after_restart(call, path) for path in (new, new, old)] == [0, HIT, HIT]
    assert hits_after_restart(call, new, THIRD) == 0
    assert [hits_after_restart(call, STOCK, prompt) for prompt in (SECOND, THIRD)] == [HIT, 0]


def test_fast_file_keeps_its_owner_when_it_is_cleared(server, tmp_path, old, new):
    call = server(flags=on_files(tmp_path, "fast_file")[0])
    assert [hits_after_restart(call, path) for path in (STOCK, old, new, new)] == [0, HIT, 0, HIT]
    assert call("facts")["sharers"] == 1  # our pools
    call("clear_store")
    assert [hits_after_restart(call, path) for path in (new, old, STOCK)] == [0, 0, HIT]


def test_every_kind_of_update_and_back(server, tmp_path, old, new):
    call, alone = server(2), server()
    assert hits_after_restart(call, old) == 0
    assert not call("update_from_disk", str(tmp_path / "missing"))
    assert call("hits", FIRST) == HIT
    assert call("update_from_disk", new)
    assert [call("hits", FIRST) for _ in range(2)] == [0, HIT]
    assert hits_after_restart(alone, new) == HIT  # at another TP size

    call("update_from_ipc", 1, 3)  # the first rank's weights stay as they are
    assert [call("hits", FIRST) for _ in range(2)] == [0, HIT]
    call("begin_session", 1, 4)
    assert call("hits", FIRST) == call("hits", SECOND) == 0
    call("end_session")
    assert [call("hits", FIRST) for _ in range(2)] == [0, HIT]
    call("begin_session", 1, 3)
    call("end_session")
    assert (call("hits", FIRST), call("hits", SECOND)) == (HIT, 0)
    assert call("update_from_disk", old)
    assert (call("hits", FIRST), call("hits", SECOND)) == (HIT, 0)


def test_tensors_that_restore_a_checkpoint_get_its_pages_back(server, old):
    call = server()
    assert hits_after_restart(call, old) == 0
    call("update_from_ipc", 2, 2)
    call("update_from_ipc", 1, 1)
    assert call("hits", FIRST) == HIT


@pytest.mark.parametrize("flush", [True, False], ids=["flush refused", "no flush"])
def test_what_the_cache_holds_at_an_update_reaches_neither_weights(server, old, new, flush):
    call = server()
    call("restart", old)
    call("hold_backups")
    call("ask", [FIRST])
    assert call("update_from_disk", new, flush) != flush
    call("release_backups")
    assert call("hits", SECOND) == 0  # computed by the new weights, before any flush
    assert [call("hits", FIRST) for _ in range(2)] == [0, HIT]
    assert hits_after_restart(call, new) == HIT
    assert hits_after_restart(call, old, SECOND) == 0


def test_host_pages_that_no_forward_pass_made_keep_their_weights_name(server, old, new):
    call = server()
    call("restart", old)
    assert call("has_one_author_after_update", new, 0)
    assert not call("has_one_author_after_update", old, 1)


def test_decoder_replay_keeps_apart(server, tmp_path, old):
    assert hits_after_restart(server(), old) == 0
    flags = (*on_files(tmp_path)[0], "--enable-decoder-swa-bounded-replay")
    assert hits_after_restart(server(flags=flags), old) == 0


def test_another_format_or_rope_keeps_apart(server, old):
    call = server()
    assert hits_after_restart(call, old) == 0
    call("restart", old, {"rope_scaling": {"factor": 4}})
    assert call("hits", FIRST) == 0
    call("change_format", {"state_dtype": "bfloat16"})
    assert hits_after_restart(call, old) == 0


def test_the_owner_outlasts_attaching_clearing_and_a_lost_marker(server, tmp_path, old, new):
    call, other = server(), server()
    assert hits_after_restart(call, old) == 0
    other("restart", new)
    other("attach_again")
    assert other("hits", FIRST) == 0
    other("clear_store")
    assert call("hits", FIRST) == hits_after_restart(other, new) == 0
    (marker,) = (tmp_path / "store").glob("dsv4-pools-owner*")
    marker.unlink()
    assert call("hits", SECOND) == hits_after_restart(other, new, SECOND) == 0
    assert hits_after_restart(other, STOCK, SECOND) == HIT


def test_mooncake_store(server, master, old, new):
    _, flags = master
    stock, call, other = server(flags=flags()), server(flags=flags(0)), server(flags=flags(0))
    assert (hits_after_restart(stock, STOCK), hits_after_restart(call, old)) == (0, HIT)
    assert call("backend_seen_by_sglang")[0] == "MooncakeStore"
    call("remove_from_mooncake", "dsv4-pools-owner.*tokens$")  # the spare is left
    assert (hits_after_restart(other, new), other("hits", FIRST)) == (0, HIT)
    call("remove_from_mooncake", "dsv4-pools-owner")
    assert call("hits", SECOND) == hits_after_restart(other, new, SECOND) == 0
    assert stock("hits", SECOND) == HIT
