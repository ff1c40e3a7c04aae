"""Posting writes to one decode peer through SGLang's `Transport`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sglang.srt.disaggregation.transport.base import Copy

from sgl_dsv4_pools.transfer.plan import Entries, Writes


class Buffers:
    """One side's entries, addressed from the lowest of them.

    Transports spend microseconds of Python on each `Copy`, and a `Copy` names one buffer
    a side. They only add its offsets to that buffer's address, so offsets from the
    lowest entry let one `Copy` carry the writes of all entries.
    """

    def __init__(self, keys: Sequence[Any], addresses: Mapping[Any, int]) -> None:
        self.key = min(keys, key=addresses.__getitem__)
        self.offsets = np.array([addresses[key] - addresses[self.key] for key in keys], np.int64)


class Link:
    """Our entries paired with a peer's."""

    def __init__(
        self, remote: Any, source: Buffers, target: Buffers, page_bytes: Sequence[int]
    ) -> None:
        self.remote = remote
        self.entries = Entries(source.offsets, target.offsets, np.array(page_bytes, np.int64))
        self.page_bytes = sum(page_bytes)
        self._source_key = source.key
        self._target_key = target.key

    def copy(self, writes: Writes, source_key: Any = None) -> Copy:
        """`writes` read from our entries, or from the buffer `source_key`."""
        source = self._source_key if source_key is None else source_key
        return Copy(src=source, dst=self._target_key, ranges=writes.view(np.uint64))
