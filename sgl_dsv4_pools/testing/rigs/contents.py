"""Known bytes for every page, so that decode can check a KV transfer without prefill's help."""

import zlib
from collections.abc import Sequence

import torch

from sgl_dsv4_pools.device.tensors import page_rows
from sgl_dsv4_pools.geometry.layout import Entry
from sgl_dsv4_pools.geometry.regions import Region

_FILL_PAGES = 256


class PageContents:
    """The entries of one component, as [pages, 8-byte words a page]."""

    def __init__(
        self, entries: Sequence[Entry], regions: Sequence[Region], device: torch.device
    ) -> None:
        self._device = device
        self._words = {
            zlib.crc32(f"{entry.name}/{entry.layer}".encode()): page_rows(region, device).view(
                torch.int64
            )
            for entry, region in zip(entries, regions, strict=True)
        }

    def fill(self, first: int = 0, step: int = 1) -> None:
        """A shard holds page `first` and every `step`th after it."""
        for salt, words in self._words.items():
            for pages in torch.arange(len(words), device=self._device).split(_FILL_PAGES):
                words[pages] = _expected(salt, first + pages * step, words)

    def clear(self) -> None:
        for words in self._words.values():
            words.zero_()

    def take(self, source: Sequence[int], target: Sequence[int]) -> bool:
        """Whether pages `target` hold prefill's pages `source`. Leaves them cleared."""
        theirs, ours = (
            torch.as_tensor(ids, dtype=torch.int64, device=self._device) for ids in (source, target)
        )
        wrong = torch.zeros((), dtype=torch.bool, device=self._device)
        for salt, words in self._words.items():
            wrong |= (words.index_select(0, ours) != _expected(salt, theirs, words)).any()
            words.index_fill_(0, ours, 0)
        return not wrong

    def is_clear(self) -> bool:
        extremes = [end for words in self._words.values() for end in words.aminmax()]
        return not extremes or not torch.stack(extremes).any()


def _expected(salt: int, pages: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    """Differs for every entry, page and word."""
    in_page = torch.arange(words.shape[1], device=words.device) * 0x2545F4914F6CDD1D
    return ((pages + (salt << 24)) * 0x5851F42D4C957F2D)[:, None] + in_page
