"""Transfer ranks: the prefill ranks that send a request, numbered alike on both servers."""

from collections.abc import Iterable
from typing import NamedTuple


class Topology(NamedTuple):
    """One prefill DP group."""

    cp_size: int
    pp_size: int
    cp_shards: bool  # each CP rank sends a share of the pages; otherwise they are replicas

    @property
    def sending_cp_ranks(self) -> range:
        return range(self.cp_size if self.cp_shards else 1)

    def transfer_rank(self, tp_rank: int, cp_rank: int, pp_rank: int) -> int:
        """The number in a rank's reports. It is SGLang's, so that stock peers agree."""
        return (tp_rank * self.pp_size + pp_rank) * self.cp_size + cp_rank

    def senders(self, tp_rank: int, pp_ranks: Iterable[int]) -> set[int]:
        """Every rank that must report before a decode rank served by `tp_rank` succeeds."""
        return {
            self.transfer_rank(tp_rank, cp_rank, pp_rank)
            for pp_rank in pp_ranks
            for cp_rank in self.sending_cp_ranks
        }
