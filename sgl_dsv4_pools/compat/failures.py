"""SGLang gives its own failures only as text. These causes label a metric, and decide nothing."""

import re

from sgl_dsv4_pools.protocol.causes import Cause

_WORDS = {
    Cause.PEER_DOWN: "lost connection|is down|not alive",
    Cause.TIMEOUT: "timed out|timeout",
    Cause.ABORTED: "abort",
    Cause.TRANSPORT: "nixl|mooncake|transfer|failed to send|write",
}


def sglang_cause(reason: str) -> Cause:
    found = (cause for cause, words in _WORDS.items() if re.search(words, reason, re.I))
    return next(found, Cause.OTHER)
