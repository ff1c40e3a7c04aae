import numpy as np
import pytest
import torch

from sgl_dsv4_pools.device.tensors import page_rows
from sgl_dsv4_pools.device.upload import Upload
from sgl_dsv4_pools.geometry.regions import Region

pytestmark = pytest.mark.gpu


def test_each_reader_gets_its_own_numbers_and_no_call_waits_for_a_busy_stream():
    stream, busy = torch.cuda.Stream(), torch.cuda.Event()
    upload = Upload(stream)
    counts = (1024, 3, 8192, 20_001, 5)

    def read_back():
        for count in counts:
            numbers = np.arange(count) + count
            region = Region(upload(numbers.tobytes()), numbers.nbytes, numbers.nbytes)
            yield page_rows(region, stream.device).clone()

    with torch.cuda.stream(stream):
        list(read_back())  # the first use of a kernel or an allocation may wait
        torch.cuda._sleep(4_000_000_000)
        busy.record()
        copies = list(read_back())
    assert not busy.query()
    stream.synchronize()
    for count, copy in zip(counts, copies, strict=True):
        assert copy.view(torch.int64)[0].tolist() == list(range(count, 2 * count))
