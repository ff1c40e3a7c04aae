"""The driver's calls are stood in for; `tests/sharding` and `tests/hicache` map real memory."""

import pytest
import torch

from sgl_dsv4_pools.device import ipc
from sgl_dsv4_pools.device.collectives import RankGroup
from sgl_dsv4_pools.device.mapped_tensors import MappedTensors


class ThreeAlikeRanks(RankGroup):
    def all_gather(self, ours):
        return torch.stack([ours] * 3)


@pytest.fixture
def mapped_now(monkeypatch):
    """The peers that are mapped. Only the first has NVLink."""
    mapped = []

    def map_places(undo, places):
        mapped.append(places)
        undo.callback(mapped.pop)
        return [offset for _, offset in places]

    def require_nvlink(ours, theirs):
        if mapped:
            raise RuntimeError("no NVLink")

    monkeypatch.setattr(ipc, "places_of", lambda addresses: [("handle", 8)] * len(addresses))
    monkeypatch.setattr(ipc, "map_places", map_places)
    monkeypatch.setattr(ipc, "require_nvlink", require_nvlink)
    return mapped


def test_a_peer_without_nvlink_leaves_none_mapped(mapped_now):
    mapped = MappedTensors(needs_nvlink=True)
    assert mapped.connect(ThreeAlikeRanks(), [1, 2], [torch.zeros(1)]) == "rank 0: no NVLink"
    assert mapped_now == []


def test_peers_are_mapped_over_any_link_unless_nvlink_is_needed(mapped_now):
    mapped = MappedTensors(needs_nvlink=False)
    assert mapped.connect(ThreeAlikeRanks(), [1, 2], [torch.zeros(1)]) is None
    assert (mapped.addresses, len(mapped_now)) == ({1: [8], 2: [8]}, 2)
    mapped.close()
    assert mapped_now == []
