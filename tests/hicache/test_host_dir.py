"""A host tier in a folder, which outlives its ranks."""

import os
import signal
import stat
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from support import DSPARK, ENCODER_REPLAY, MTP, V41
from support.connectors import WITH_TESTS, eventually, on_all
from support.host import conversations
from support.node import PLAN, PYTHON_TREE, cold, hit_of, serve_at, start_group

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import HostPlan
from sgl_dsv4_pools.hicache.node.events import EventBacklog
from sgl_dsv4_pools.hicache.node.folder import INDEX, KEEP_ORPHANS_S, PAGES, TierFolder
from sgl_dsv4_pools.testing.rigs.host_spec import NodePlace

TURNS = conversations(4, 3, 1700, 300)
EARLIER, LATER = TURNS[:8], TURNS[8:]
HITS = [len(prompt) // 256 * 256 for prompt in EARLIER[4:]]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Two processes, and the right answers to the later turns."""
    folder = tmp_path_factory.mktemp("ranks")
    with ExitStack() as cleanup:
        groups = [start_group(cleanup, folder, "write_back") for _ in range(2)]
        yield groups, cold(groups[0], LATER)


@pytest.fixture
def place(tmp_path, host_dir):
    return NodePlace(tmp_path / "launch", 0, host_dir)


@pytest.fixture
def ended(ranks, place):
    """A rank that has served the earlier turns and shut down."""
    groups, _ = ranks
    serve_at(groups[0], place)
    on_all(groups[0], "turn", EARLIER)
    on_all(groups[0], "shut_down")
    yield groups[0]
    for group in groups:
        on_all(group, "shut_down")
        group[0].call("set_author", "weights")


def hits(group, wanted):
    every = on_all(group, "turn", LATER)
    assert all([digest for digest, _ in answers] == wanted for answers in every)
    return list(map(hit_of, every[0]))


def only(place, suffix):
    (file,) = place.host_dir.glob(f"*{suffix}")
    return file


@pytest.mark.parametrize(
    ("write", "tp_size", "flags", "variables"),
    [
        ("write_back", 2, MTP, {}),
        ("write_through", 1, (), PYTHON_TREE),
        ("write_through_selective", 1, MTP, PYTHON_TREE),
    ],
)
def test_conversations_go_on_after_a_restart(
    cleanup, tmp_path, place, write, tp_size, flags, variables
):
    more = {"variables": WITH_TESTS | variables, "events": True, "pages": 48, "swa_pages": 48}
    group = start_group(cleanup, tmp_path, write, tp_size, flags, **more)
    wanted = cold(group, LATER)
    serve_at(group, place)
    on_all(group, "turn", EARLIER)
    for _ in range(2):  # what was restored is kept again
        serve_at(group, place)
    assert on_all(group, "announced")[0] == (0, sum(HITS) // 256)
    assert hits(group, wanted) == HITS
    assert group[0].call("hits_by_source")["earlier_run"] == sum(HITS)
    assert all(free == size for free, size in on_all(group, "free_and_size"))
    modes = [stat.S_IMODE(file.stat().st_mode) for file in place.host_dir.iterdir()]
    assert modes == [0o600, 0o600]


@pytest.mark.parametrize(("pages", "keeps_all"), [(200, True), (1, False)])
def test_a_tier_of_another_size_keeps_what_fits(ranks, ended, place, pages, keeps_all):
    serve_at(ended, place, HostPlan(pages=pages, swa_pages=16, swa_page_blocks=3))
    found = hits(ended, ranks[1])
    assert (found == HITS) is keeps_all
    assert sum(found) > 0


@pytest.mark.parametrize(
    ("write", "more"),
    [
        ("write_back", {"flags": DSPARK}),
        ("write_back", {"flags": (*DSPARK, *ENCODER_REPLAY)}),
        pytest.param("write_through", {"flags": ENCODER_REPLAY}, marks=pytest.mark.slow),
    ],
)
def test_v41_hits_on_a_neighbour_and_after_a_restart(cleanup, tmp_path, place, write, more):
    more = more | {"shape": replace(V41, draft_layers=3)}
    one, other = (start_group(cleanup, tmp_path, write, **more) for _ in range(2))
    wanted = cold(one, LATER)
    serve_at(one, place)
    on_all(one, "turn", EARLIER)
    serve_at(one, place)
    serve_at(other, place._replace(rank=1))
    assert hits(one, wanted) == HITS
    assert hits(other, wanted) == [len(prompt) // 256 * 256 for prompt in LATER]


def test_salted_pages_come_back_under_their_salt(ended, place):
    (rank,), prompt = ended, conversations(1, 1, 1100, 0, seed=5)[0]
    serve_at(ended, place)
    rank.call("salted", prompt, {"cache_salt": "süß", "lora_id": "a"})
    serve_at(ended, place)
    assert rank.call("salted", prompt, {"cache_salt": "süß"}) == 0
    assert rank.call("salted", prompt, {"cache_salt": "süß", "lora_id": "a"}) == 1024


def test_other_weights_get_the_memory_and_no_hit(ranks, ended, place):
    inode = only(place, PAGES).stat().st_ino
    ended[0].call("set_author", "other weights")
    serve_at(ended, place)
    assert hits(ended, ranks[1]) == [0] * 4
    assert only(place, PAGES).stat().st_ino == inode


def test_pages_that_were_taken_over_are_nobodys_even_if_that_start_fails(ranks, ended, place):
    (taker, reader), wanted = ranks
    serve_at(reader, place._replace(rank=1))
    taker[0].call("only_take_over", PLAN, place)
    serve_at(taker, place)
    assert hits(reader, wanted) == [0] * 4
    assert "found" not in taker[0].log.rpartition("host tier: left")[2]


def test_a_large_tiers_events_go_out_in_order_over_several_steps():
    backlog, events = EventBacklog(), [[number] * 200_000 for number in range(9)]
    for event in events[:-1]:
        backlog.hold([event])
    assert backlog.take(events[-1:]) == []
    backlog.release()
    steps = list(iter(lambda: backlog.take([]), []))
    assert len(steps) == 3
    assert [event for step in steps for event in step] == events


def test_another_cache_format_gets_no_hit(cleanup, tmp_path, ended, place):
    group = start_group(cleanup, tmp_path, "write_back", flags=MTP)
    wanted = cold(group, LATER)
    serve_at(group, place)
    assert hits(group, wanted) == [0] * 4


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (PAGES, lambda file: os.truncate(file, 1 << 20), "its pages are cut short"),
        (INDEX, lambda file: os.truncate(file, 70_000), "it is cut short"),
        (INDEX, lambda file: file.write_bytes(b"x" * 70_000), "it is not an index"),
        (PAGES, lambda file: file.chmod(0o666), "not a file of this user alone"),
    ],
)
def test_a_damaged_file_costs_the_hits_and_is_reported(
    ranks, ended, place, suffix, damage, message
):
    damage(only(place, suffix))
    serve_at(ended, place)
    assert hits(ended, ranks[1]) == [0] * 4
    assert message in ended[0].log


def test_a_neighbours_pages_that_are_cut_short_while_it_is_read_cost_the_hits(ranks, ended, place):
    pages = only(place, PAGES)
    serve_at(ended, place._replace(rank=1))
    os.truncate(pages, 0)
    assert hits(ended, ranks[1]) == [0] * 4


def test_after_sigkill_what_had_reached_the_host_still_hits(cleanup, tmp_path, ranks, ended, place):
    killed = start_group(cleanup, tmp_path, "write_through")
    place = place._replace(host_dir=place.host_dir / "killed")
    serve_at(killed, place)
    on_all(killed, "turn", EARLIER)
    killed[0].begin("churn", 10, 0)
    time.sleep(0.15)
    killed[0].stop()
    serve_at(ended, place)
    assert all(found <= hit for found, hit in zip(hits(ended, ranks[1]), HITS, strict=True))
    assert "found 0 tokens" not in ended[0].log


def test_servers_that_share_the_folder_read_each_other_and_those_that_have_ended(
    ranks, ended, place
):
    (one, other), wanted = ranks
    serve_at(one, place._replace(rank=1))
    assert hits(one, wanted) == HITS
    assert one[0].call("hits_by_source")["earlier_run"] == sum(HITS)
    serve_at(other, place._replace(rank=2, launch=place.launch.with_name("other")))
    assert eventually(lambda: one[0].call("neighbours_met") == 1)
    assert hits(other, wanted) == [len(prompt) // 256 * 256 for prompt in LATER]
    assert other[0].call("hits_by_source")["neighbour"] > sum(HITS)


def test_orphans_make_room_and_a_running_servers_files_do_not(
    cleanup, tmp_path, ranks, ended, place
):
    orphan, tier_bytes = only(place, PAGES), only(place, PAGES).stat().st_size
    serve_at(ended, place._replace(rank=1))
    new = start_group(cleanup, tmp_path, "write_back")
    new[0].call("limit_folder", 2.5 * tier_bytes)
    serve_at(new, place._replace(rank=2))
    assert not orphan.exists()
    assert len(list(place.host_dir.glob(f"*{PAGES}"))) == 2

    on_all(ended, "turn", EARLIER)
    on_all(new, "shut_down")
    new[0].call("limit_folder", 1.5 * tier_bytes)
    serve_at(new, place._replace(rank=3))
    assert "will not outlive this server" in new[0].log
    assert hits(new, ranks[1]) == HITS  # from the one that is running
    assert len(list(place.host_dir.glob(f"*{PAGES}"))) == 1


def test_a_folder_that_fills_up_meanwhile_is_given_up(cleanup, tmp_path, ranks, place):
    group = start_group(cleanup, tmp_path, "write_back", tp_size=2)
    group[0].call("fill_up_folder")
    serve_at(group, place)
    assert "No space left" in group[0].log
    assert not list(place.host_dir.iterdir())
    on_all(group, "turn", EARLIER)
    assert hits(group, ranks[1]) == HITS


def test_only_old_orphans_are_swept_away(ended, place):
    folder, orphan = TierFolder(place.host_dir), only(place, PAGES).stem
    (notes := place.host_dir / "notes.pages").write_text("not ours")
    serve_at(ended, place._replace(rank=1))
    folder.delete_old_orphans()
    names = folder.names()
    assert len(names) == 2
    ended[0].send_signal(signal.SIGSTOP)
    for name in names:
        folder.index_of(name, is_writable=True).head["heartbeat"] -= KEEP_ORPHANS_S
    folder.delete_old_orphans()
    ended[0].send_signal(signal.SIGCONT)
    assert folder.names() == names - {orphan}
    assert notes.exists()


def test_a_folder_that_cannot_serve_is_refused(tmp_path, host_dir):
    (host_dir / "file").touch()
    with pytest.raises(ConfigError, match=r"Not a directory\. Name a writable folder"):
        TierFolder.given(host_dir / "file" / "below", "--flag")
    with pytest.raises(ConfigError, match="Name a folder on a tmpfs"):
        TierFolder.given(Path(__file__).parent, "--flag")
