import pytest
import torch
from support.connectors import DEVICE

from sgl_dsv4_pools.kernels.records import MoveJob, Plane, RecordMove, move_records_reference


@pytest.mark.parametrize("halt", [0, 1])
def test_the_kernel_writes_what_its_reference_does_and_nothing_once_halted(halt):
    torch.manual_seed(0)
    pages = torch.randint(256, (5, 37440), dtype=torch.uint8, device=DEVICE)
    ours, wanted = (torch.full_like(pages[:2], 7) for _ in range(2))
    source, target, reference = (
        [Plane(buffer, 576), Plane(buffer, 8, 64 * 576)] for buffer in (pages, ours, wanted)
    )
    ids = torch.randint(5 * 64, (100,), device=DEVICE)
    words = torch.tensor([10, 91, halt], device=DEVICE)
    start, stop, halted = (word.data_ptr() for word in words)
    move = RecordMove(
        source, target, [MoveJob(ids.data_ptr(), start, stop, ours.data_ptr())], halted
    )
    move(torch.tensor([[plane.records.data_ptr() for plane in source]], device=DEVICE))
    for plane, into in zip(source, reference, strict=True):
        move_records_reference(plane, ids[10 : 10 if halt else 91], into)
    assert torch.equal(ours, wanted)
