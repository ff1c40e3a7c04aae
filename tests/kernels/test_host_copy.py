from itertools import chain

import pytest
import torch

from sgl_dsv4_pools.cli.workspace import has_gpu
from sgl_dsv4_pools.kernels import host_copy
from sgl_dsv4_pools.kernels.host_copy import (
    SKIPPED,
    HostPages,
    Mirror,
    PageBatch,
    PageCopy,
    PeerBuffer,
    copy_pages_reference,
)

DEVICE = "cuda" if has_gpu() else "cpu"  # Triton's interpreter runs the same kernel on a CPU


def mirrors(sizes, device_pages, host_pages, seed):
    random = torch.Generator().manual_seed(seed)

    def rows(count, size):
        return torch.randint(256, (count, size), dtype=torch.uint8, generator=random)

    host = rows(host_pages, sum(sizes))
    columns = (host.pin_memory() if has_gpu() else host).split(sizes, 1)
    return [Mirror(rows(device_pages, part.shape[1]).to(DEVICE), part) for part in columns]


def pages(on_device, routes):
    slots = torch.tensor(on_device)[:, None] * 256 + torch.arange(256)
    return HostPages(slots.flatten().to(DEVICE), torch.tensor(routes, device=DEVICE))


def batch(moved):
    return PageBatch(moved.slots.data_ptr(), moved.routes.data_ptr(), *moved.routes.shape)


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize("chosen", [(range(3), range(2)), (range(1, 2), range(0))])
def test_the_kernel_moves_the_bytes_that_the_reference_moves_and_no_others(to_host, chosen):
    def groups():
        first, second = mirrors([149760, 16], 4, 3, 1)
        return mirrors([37440, 8448, 1728], 9, 7, 0), [first, second._replace(block=1)]

    ours, expected = groups(), groups()
    windows = pages([3, 0, 1], [[0, 2, 0], [1, SKIPPED, 1], [2, 1, SKIPPED]])
    moves = pages([8, 1, 5, 2], [[0, 3], [2, 6], [3, 0]]), windows
    PageCopy(*ours)(chosen, [batch(move) for move in moves], to_host)
    for group, some, move in zip(expected, chosen, moves, strict=True):
        copy_pages_reference(group[some.start : some.stop], move, to_host)
    for got, wanted in zip(chain(*ours), chain(*expected), strict=True):
        assert torch.equal(got.device, wanted.device)
        assert torch.equal(got.host, wanted.host)


def test_each_mirror_takes_its_own_block_unless_that_is_skipped():
    group = [each._replace(block=at) for at, each in enumerate(mirrors([32, 48, 16], 2, 5, 0))]
    wanted = group[0].host[4], group[1].device[1].cpu().clone(), group[2].host[2]
    move = pages([1], [[0, 4, SKIPPED, 2]])
    PageCopy(group, [])((range(3), range(0)), (batch(move), PageBatch()), False)
    assert all(map(torch.equal, (mirror.device[1].cpu() for mirror in group), wanted))


def test_pages_that_are_not_aligned_are_refused():
    with pytest.raises(ValueError, match="aligned to 16 B, got 24 B"):
        PageCopy(mirrors([24], 2, 2, 0), [])


@pytest.mark.gpu
def test_offsets_past_4_gib_on_both_sides():
    size, count = 1 << 20, 4200
    device = torch.zeros((count, size), dtype=torch.uint8, device="cuda")
    host = torch.zeros((count, size), dtype=torch.uint8, pin_memory=True)
    device[-1].random_(256)
    copy, everything = PageCopy([Mirror(device, host)], []), (range(1), range(0))
    for page, to_host in ((count - 1, True), (count - 2, False)):
        move = pages([page], [[0, count - 3]])
        copy(everything, (batch(move), PageBatch()), to_host)
        torch.cuda.synchronize()
    assert device[-1].any()
    assert torch.equal(device[-2], device[-1])
    assert torch.cuda.get_device_properties().multi_processor_count > 2 * host_copy.PROGRAMS


@pytest.mark.parametrize("to_host", [True, False])
def test_a_load_and_no_backup_also_writes_where_each_peer_wants_it(to_host):
    move = pages([4, 1, 2], [[0, 3], [1, SKIPPED], [2, 6]])
    wanted = (torch.tensor([[1, 2, 3, 0, 0], [3, 0, 4, 0, 0], [2, 1, 0, 0, 0]]) * 256).to(DEVICE)

    def copied(copy):
        ranks = [mirrors([37440, 1728], 5, 7, seed) for seed in range(4)]
        ours = [
            mirror._replace(
                peers=tuple(
                    PeerBuffer(
                        rank[at].device.data_ptr() - mirror.device.data_ptr(), slots.data_ptr()
                    )
                    for rank, slots in zip(ranks[1:], wanted, strict=True)
                )
            )
            for at, mirror in enumerate(ranks[0])
        ]
        copy(ours)
        return [mirror.device.cpu() for mirror in chain(*ranks)] + [ours[0].host]

    got = copied(
        lambda ours: PageCopy(ours, [])((range(2), range(0)), (batch(move), PageBatch()), to_host)
    )
    expected = copied(lambda ours: copy_pages_reference(ours, move, to_host))
    assert all(map(torch.equal, got, expected))
    assert torch.equal(got[4][4], got[0][2]) != to_host
