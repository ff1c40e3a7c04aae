"""Why a handoff failed, in one word, from the reason that either side gave."""

import re

LAYOUT, WEIGHTS, CHECKSUM, ABORTED, OTHER = "layout", "weights", "checksum", "aborted", "other"
REFUSALS = (LAYOUT, WEIGHTS)
_PATTERNS = {
    OTHER: "prompt's length|prefill rejected",  # the rest of their words may be the client's
    WEIGHTS: "disagree on the weights",
    CHECKSUM: "checksum",
    LAYOUT: "disagree|cannot pair|mismatch|prefill speculates",
    "peer_down": "has exited|lost connection|is down|not alive",
    "timeout": "timed out|timeout",
    "bad_pages": "outside",
    ABORTED: "abort|gave this request up",
    "transport": "nixl|mooncake|transfer|failed to send|write",
}
CAUSES = tuple(_PATTERNS)


def cause_of(reason: str) -> str:
    return next((c for c, words in _PATTERNS.items() if re.search(words, reason, re.I)), OTHER)
