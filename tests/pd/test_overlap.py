from support.host import start_ranks

from sgl_dsv4_pools.geometry.host_budget import HostRequest


def test_a_chunk_goes_before_caching_only_if_caching_will_free_none_of_its_pages(cleanup, tmp_path):
    (rank,) = start_ranks(cleanup, tmp_path)
    rank.call("start", True, HostRequest())
    whole_pages = list(range(3, 3 + 768))
    assert rank.call("may_send_first", whole_pages)
    assert not rank.call("may_send_first", whole_pages)  # its last page is computed again
    assert rank.call("may_send_first", [*whole_pages, *[5] * 300])
