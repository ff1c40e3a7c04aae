"""A pool that is sized as a replicated one, and allocates one rank's share of the c4 pages."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

from sgl_dsv4_pools.geometry.indexer_scratch import PAGE_KEYS
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool


class C4SharePool(TokenToKVPool):
    @cached_property
    def c4_layers(self) -> list[int]:
        return self.layout.model.owners(4, self.layout.layers)

    @abstractmethod
    def _num_shares(self) -> int:
        """Asked while SGLang's constructor runs."""

    def _make_kv_pool(self, **arguments: Any) -> Any:
        # The 64-token SWA pages of SM120 come through here too, before the compressed ones.
        if arguments["page_size"] == PAGE_KEYS and hasattr(self, "kv_pools"):
            arguments["size"] = self._share_of(arguments["size"])
        return super()._make_kv_pool(**arguments)

    def _make_indexer_pool(self, size: int, *rest: Any, **options: Any) -> Any:  # type: ignore[override]
        return super()._make_indexer_pool(self._share_of(size), *rest, **options)

    def _share_of(self, records: int) -> int:
        return ceil_div(records, PAGE_KEYS * self._num_shares()) * PAGE_KEYS
