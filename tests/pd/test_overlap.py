import pytest
from support.connectors import stalled_mid_write
from support.host import start_ranks

from sgl_dsv4_pools.geometry.host_budget import HostRequest


def test_a_chunk_goes_before_caching_only_if_caching_will_free_none_of_its_pages(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path)
    rank.call("start", True, HostRequest())
    whole_pages = list(range(3, 3 + 768))
    assert rank.call("may_send_first", whole_pages)
    assert not rank.call("may_send_first", whole_pages)  # its last page is computed again
    assert rank.call("may_send_first", [*whole_pages, *[5] * 300])


@pytest.mark.connectors
def test_caching_waits_for_the_last_chunk_only_briefly_and_on_an_idle_prefill(cluster):
    prefill, decode = cluster.prefill(), cluster.decode()
    request = stalled_mid_write(cluster, prefill, decode)
    forever = 3600
    assert not prefill.call("gives_head_start", request.room, 0.01)
    for work in ("waiting_queue", "inflight_steps", "chunked_req"):
        assert not prefill.call("gives_head_start", request.room, forever, work)
    assert not prefill.call("waits_as_dummy_rank", request.room)
    prefill.call("resume_write_in", 0.5)
    assert prefill.call("gives_head_start", request.room, forever)
