"""Whether a server should get traffic, by what its ranks know of their peers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

READY_ROUTE = "dsv4_pools/ready"
INFO_ROUTE = "dsv4_pools/server_info"  # for Dynamo's workers, which have no `/server_info`


class Peers(NamedTuple):
    """The peers that a rank has met, and that are still there."""

    num_matching: int = 0
    mismatches: Sequence[str] = ()  # one reason for each of the others
    # It has served with these weights, and not been refused lately. Its matching peers may just be
    # restarting, and an unready server would get no request by which to meet them again.
    is_trusted: bool = False

    def why_not_ready(self) -> str | None:
        is_odd = self.mismatches and not self.num_matching and not self.is_trusted
        return self.mismatches[0] if is_odd else None


def why_not_ready(states: Sequence[Mapping[str, Any]]) -> str | None:
    """`states` are the DP ranks' reports in `/server_info`."""
    reasons = [state["not_ready"] for state in states if state.get("not_ready")]
    if reasons and len(reasons) == len(states):
        return reasons[0]
    # All ranks have one layout, so those that have met no peer yet would fare no better.
    peers = [Peers(**state.get("peers", {})) for state in states]
    mismatches = [reason for each in peers for reason in each.mismatches]
    num_matching = sum(each.num_matching for each in peers)
    return Peers(num_matching, mismatches, any(each.is_trusted for each in peers)).why_not_ready()
