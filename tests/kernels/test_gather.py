import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_dsv4_pools.kernels.gather import RowGather, gather_rows_reference

# Without a GPU the kernel runs under Triton's interpreter.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
POISON = 0xA5


def random_entries(page_bytes, num_pages):
    return [
        torch.randint(256, (num_pages, n), dtype=torch.uint8, device=DEVICE) for n in page_bytes
    ]


@settings(max_examples=25)
@given(
    page_bytes=st.lists(st.sampled_from([16, 1728, 4352, 8448, 37440]), min_size=1, max_size=4),
    page_ids=st.lists(st.integers(0, 11), min_size=1, max_size=6),
    data=st.data(),
)
def test_kernel_and_reference_pack_the_asked_rows_and_no_more(page_bytes, page_ids, data):
    entries = random_entries(page_bytes, 12)
    stream = [entry[page] for entry in entries for page in page_ids]
    first = data.draw(st.integers(0, len(stream) - 1))
    rows = range(first, data.draw(st.integers(first + 1, len(stream))))
    guard = torch.full((64,), POISON, dtype=torch.uint8, device=DEVICE)
    expected = torch.cat([*stream[rows.start : rows.stop], guard])
    pages = torch.tensor(page_ids, device=DEVICE)

    out = torch.full_like(expected, POISON)
    gather_rows_reference(entries, pages, rows, out)
    assert torch.equal(out, expected)
    kernel = RowGather(entries)
    for _ in range(2):  # the second launch takes the direct route
        out.fill_(POISON)
        kernel(pages.data_ptr(), len(pages), rows, out.data_ptr())
        assert torch.equal(out, expected)


def test_unaligned_pages_are_refused():
    with pytest.raises(ValueError, match="aligned to 16 B, got 24 B"):
        RowGather(random_entries([24], 2))


@pytest.mark.gpu
def test_pages_past_4_gib():
    entry = torch.empty((130_000, 37440), dtype=torch.uint8, device="cuda")
    pages = torch.tensor([129_999, 3, 120_000], device="cuda")
    entry[pages] = random_entries([37440], 3)[0]
    out = torch.zeros(3 * 37440, dtype=torch.uint8, device="cuda")
    RowGather([entry])(pages.data_ptr(), 3, range(3), out.data_ptr())
    assert torch.equal(out, entry[pages].flatten())
