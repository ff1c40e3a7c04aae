"""What V4.1 keeps in place of an SWA pool under encoder replay: one page for each request."""

from typing import NamedTuple

from sgl_dsv4_pools.geometry.layout import Entry, Layout
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, WINDOW_TOKENS, ceil_div

# SGLang sets aside these sizes whatever the record format is.
_ROW_BYTES, _TAG_BYTES, _SCRATCH_COPIES, _STATE_BYTES_A_DIM = 584, 16, 4, 384


class RequestWindows(NamedTuple):
    slots: int
    chunk_tokens: int  # on one attention-DP rank

    def pages(self, entry: Entry) -> int:
        """With the reserved ones."""
        return self.slots + (1 if entry.component == "draft" else 2)

    def workspace_bytes(self, layout: Layout) -> int:
        """The rows that one forward pass attends to."""
        slots = self.slots + 1
        queries = max(self.chunk_tokens, slots * (1 + layout.options.draft_tokens))
        pages = ceil_div(slots * WINDOW_TOKENS + queries, LOGICAL_PAGE_TOKENS) + 1
        return pages * layout.state_entries[0].page_bytes

    def budget_bytes(self, layout: Layout) -> int:
        """What SGLang takes out of the KV budget for them."""
        rows, history = (self.slots + 1) * LOGICAL_PAGE_TOKENS, self.slots * WINDOW_TOKENS
        scratch_rows = max(self.chunk_tokens, history) + history + LOGICAL_PAGE_TOKENS
        tagged_rows = rows * len(layout.layers) + _SCRATCH_COPIES * scratch_rows
        num_drafts = sum(entry.component == "draft" for entry in layout.state_entries)
        return (
            tagged_rows * (_ROW_BYTES + _TAG_BYTES)
            + rows * num_drafts * _ROW_BYTES
            + self.slots * _STATE_BYTES_A_DIM * layout.model.head_dim
        )
