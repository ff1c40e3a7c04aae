"""Each DP rank's backlog: its scheduler's last load snapshot, and what it has been sent since."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from sgl_dsv4_pools.compat.routing import LoadSnapshot
from sgl_dsv4_pools.routing.load import Backlog

# A busy scheduler publishes after every prefill step. Across nodes, SGLang collects the snapshots
# regularly only for a method that reads them.
_STALE_S = 10
_UNSEEN_S = 0.05  # a snapshot may miss a request that was sent this long before it
_BURST_S = 1  # without a snapshot, a request is taken to wait this long


class Backlogs:
    def __init__(self) -> None:
        self._sent: defaultdict[int, deque[tuple[float, Backlog]]] = defaultdict(deque)

    def add(self, rank: int, request: Backlog, now_s: float) -> None:
        self._forget(rank, now_s - _STALE_S)
        self._sent[rank].append((now_s, request))

    def read(
        self, ranks: Sequence[int], snapshots: Iterable[LoadSnapshot], now_s: float
    ) -> dict[int, Backlog]:
        fresh = {each.dp_rank: each for each in snapshots if abs(now_s - each.timestamp) < _STALE_S}
        backlogs = {}
        for rank in ranks:
            snapshot = fresh.get(rank)
            self._forget(rank, snapshot.timestamp - _UNSEEN_S if snapshot else now_s - _BURST_S)
            known = _reported(snapshot) if snapshot else Backlog()
            sent = (request for _, request in self._sent[rank])
            backlogs[rank] = Backlog(*map(sum, zip(known, *sent, strict=True)))
        return backlogs

    def _forget(self, rank: int, before_s: float) -> None:
        sent = self._sent[rank]
        while sent and sent[0][0] < before_s:
            sent.popleft()


def _reported(snapshot: LoadSnapshot) -> Backlog:
    sending = snapshot.disaggregation.prefill_inflight_queue_reqs if snapshot.disaggregation else 0
    requests = snapshot.num_waiting_reqs + snapshot.num_running_reqs + sending
    return Backlog(snapshot.num_waiting_uncached_tokens, requests, snapshot.num_total_tokens)
