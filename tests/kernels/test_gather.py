import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_dsv4_pools.kernels.gather import (
    copy_rows,
    copy_rows_reference,
    gather_rows_reference,
    row_table,
)

# Without a GPU the kernel runs under Triton's interpreter.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
POISON = 0xA5


def random_entries(page_bytes, num_pages):
    return [
        torch.randint(256, (num_pages, n), dtype=torch.uint8, device=DEVICE) for n in page_bytes
    ]


def table_of(entries, targets=()):
    sources, targets = ([entry.data_ptr() for entry in side] for side in (entries, targets))
    return row_table(sources, [entry.shape[1] for entry in entries], targets).to(DEVICE)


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
    out.fill_(POISON)
    table = table_of(entries)
    copy_rows[(len(rows),)](table.data_ptr(), pages.data_ptr(), out.data_ptr(), len(pages), first)
    assert torch.equal(out, expected)


@settings(max_examples=10)
@given(
    page_bytes=st.lists(st.sampled_from([16, 1728, 37440]), min_size=1, max_size=3),
    ids=st.lists(st.permutations(range(6)), min_size=2, max_size=2),
    count=st.integers(1, 6),
)
def test_kernel_and_reference_copy_page_to_page_and_no_more(page_bytes, ids, count):
    entries, targets = random_entries(page_bytes, 6), random_entries(page_bytes, 6)
    pages, expected = (
        torch.tensor([side[:count] for side in ids], device=DEVICE),
        [*map(torch.clone, targets)],
    )
    copy_rows_reference(entries, pages[0], expected, pages[1])
    table = table_of(entries, targets)
    copy_rows[(count * len(entries),)](table.data_ptr(), pages.data_ptr(), 0, count, 0)
    assert all(map(torch.equal, targets, expected))


def test_unaligned_pages_are_refused():
    with pytest.raises(ValueError, match="aligned to 16 B, got 24 B"):
        table_of(random_entries([24], 2))


@pytest.mark.gpu
def test_pages_past_4_gib():
    entry = torch.empty((130_000, 37440), dtype=torch.uint8, device="cuda")
    pages = torch.tensor([129_999, 3, 120_000], device="cuda")
    entry[pages] = random_entries([37440], 3)[0]
    out = torch.zeros(3 * 37440, dtype=torch.uint8, device="cuda")
    table = table_of([entry])
    copy_rows[(3,)](table.data_ptr(), pages.data_ptr(), out.data_ptr(), 3, 0)
    assert torch.equal(out, entry[pages].flatten())
