"""Whether a server should get traffic, by what its ranks know of their peers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

READY_ROUTE = "dsv4_pools/ready"
INFO_ROUTE = "dsv4_pools/server_info"  # for Dynamo's workers, which have no `/server_info`


class Peers(NamedTuple):
    """The peers that a rank has met, and that are still there."""

    num_matching: int = 0
    mismatches: Sequence[str] = ()  # one reason for each of the others

    def why_not_ready(self) -> str | None:
        return self.mismatches[0] if self.mismatches and not self.num_matching else None


def why_not_ready(states: Sequence[Mapping[str, Any]]) -> str | None:
    """`states` are the DP ranks' reports in `/server_info`."""
    reasons = [state["not_ready"] for state in states if state.get("not_ready")]
    if reasons and len(reasons) == len(states):
        return reasons[0]
    # All ranks have one layout, so those that have met no peer yet would fare no better.
    peers = [Peers(**state.get("peers", {})) for state in states]
    mismatches = [reason for each in peers for reason in each.mismatches]
    return Peers(sum(each.num_matching for each in peers), mismatches).why_not_ready()
