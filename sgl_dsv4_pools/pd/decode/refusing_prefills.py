"""The prefills that refuse this decode for a mismatch that only they can see."""

import copy
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from sgl_dsv4_pools.compat.connectors import CommonKVReceiver, KVManager
from sgl_dsv4_pools.pd.bootstrap import fetch_weights
from sgl_dsv4_pools.protocol.causes import Cause, stated_cause
from sgl_dsv4_pools.protocol.weights import WeightDigests, weights_mismatch


@dataclass
class _Refusal:
    receiver: CommonKVReceiver  # a copy, to reach the same ranks again
    cause: Cause
    reason: str | None  # None once the weights agree again
    comparison: Future[None] | None = None


class RefusingPrefills:
    """A refusal stands until that prefill serves a request or has gone.

    Either side can load other weights while it gets no traffic, so each round states
    ours to that prefill again, and compares them with its own.
    """

    def __init__(
        self,
        decode: KVManager,
        restate_weights: Callable[[CommonKVReceiver], WeightDigests],
        background: Executor,
    ) -> None:
        self._decode, self._restate_weights, self._background = decode, restate_weights, background
        self._refusals: dict[tuple[str, int], _Refusal] = {}  # by prefill and its DP rank

    def reasons(self) -> dict[str, str]:
        """By the prefill's bootstrap address."""
        refusals = list(self._refusals.items())
        return {address: refusal.reason for (address, _), refusal in refusals if refusal.reason}

    def note_failure(self, receiver: CommonKVReceiver, reason: str) -> None:
        cause = stated_cause(reason)
        if cause is Cause.LAYOUT or cause is Cause.WEIGHTS:
            key = receiver.bootstrap_addr, receiver.prefill_dp_rank
            self._refusals[key] = _Refusal(copy.copy(receiver), cause, reason)

    def note_success(self, receiver: CommonKVReceiver) -> None:
        self._refusals.pop((receiver.bootstrap_addr, receiver.prefill_dp_rank), None)

    def check(self) -> None:
        for key, refusal in list(self._refusals.items()):
            receiver, is_idle = (
                refusal.receiver,
                not refusal.comparison or refusal.comparison.done(),
            )
            known = self._decode.prefill_info_table.get(receiver.bootstrap_addr)
            if known is not receiver.prefill_info:  # SGLang's heartbeat has dropped it
                self._refusals.pop(key, None)
            elif refusal.cause is Cause.WEIGHTS and is_idle:
                refusal.comparison = self._background.submit(self._compare_weights, refusal)

    def _compare_weights(self, refusal: _Refusal) -> None:
        """If prefill does not answer, the refusal stands and the next round tries again."""
        ours = self._restate_weights(refusal.receiver)
        if theirs := fetch_weights(refusal.receiver.bootstrap_addr):
            refusal.reason = weights_mismatch(theirs, ours)
