"""What the host tier keeps of an SWA page: its second half, all of it, or nothing."""

from dataclasses import replace

import pytest
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from support import DSPARK, ENCODER_REPLAY, SMALL, V41
from support.host import conversations, start_ranks
from support.storage import on_files

from sgl_dsv4_pools import CacheOptions, Layout
from sgl_dsv4_pools.geometry.host_budget import HostRequest

PROMPTS = conversations(6, 2, 1800, 60)  # short turns, which still read the hit's window
V41_DSPARK = replace(V41, draft_layers=3)
WHOLE, TRIMMED = 149_760, 76_032  # of one layer, in V4's format


def comes_back(rank):
    rank.call("start", True, HostRequest(ratio=4))
    wanted = rank.call("cold", PROMPTS)
    answers = rank.call("ask", PROMPTS)
    assert sum(served.from_host for _, served in answers) > 3000
    return [digest for digest, _ in answers] == wanted


@pytest.mark.parametrize("slots", [256, 64])
@pytest.mark.parametrize("name", ["v4", "v41", "v41_new", "uniform_fp8"])
def test_the_kept_bytes_start_at_the_first_row_of_the_window(name, slots):
    layout = Layout(V41, CacheOptions(kv_layout=name, window_page_size=slots))
    theirs, (physical_page, row) = KVLayout(name), divmod(128, slots)
    values_stride, scales_at, scales_stride = theirs.row_addressing(slots)
    start = physical_page * theirs.page_bytes(slots)
    assert layout.unread_bytes(layout.state_entries[0]) == start + row * values_stride
    assert scales_at + row * scales_stride >= row * values_stride


@pytest.mark.parametrize(("name", "extra_bytes"), [("window", 9216), ("c4_state", 16)])
def test_a_tier_that_kept_less_would_be_noticed(cleanup, tmp_path, name, extra_bytes):
    (rank,) = start_ranks(cleanup, tmp_path, shape=SMALL)
    prompts = [(talk * 2)[:length] for length in (1792, 1793) for talk in PROMPTS[:4]]
    for is_exact in (True, False):
        rank.call("start", True, HostRequest(ratio=4))
        wanted = rank.call("cold", prompts)
        assert ([digest for digest, _ in rank.call("ask", prompts)] == wanted) == is_exact
        rank.call("trim_more", name, extra_bytes)


@pytest.mark.parametrize(
    ("flags", "draft_layout", "swa_page_bytes"),
    [
        (DSPARK, None, 10 * TRIMMED),
        (DSPARK, "v41", 7 * TRIMMED + 3 * 69_632),
        ((*DSPARK, "--hicache-storage-backend", "file"), None, 10 * WHOLE),
        ((*DSPARK, *ENCODER_REPLAY), None, 0),
    ],
)
def test_v41_with_dspark_comes_back(cleanup, tmp_path, flags, draft_layout, swa_page_bytes):
    more = {"shape": V41_DSPARK, "flags": flags, "sidecar_draft_layout": draft_layout}
    _, more["variables"] = on_files(tmp_path)
    (rank,) = start_ranks(cleanup, tmp_path, **more)
    assert comes_back(rank)
    assert rank.call("facts")["swa_page_bytes"] == swa_page_bytes
    assert rank.call("round_trip", [9] * 600) == []
