"""Why a KV transfer failed, as a value.

SGLang carries only a failure's text, between its threads and to the peer. So the code that fails
a request puts the cause in front of that text, as in "[layout] prefill and decode disagree on ...".
"""

import re
from enum import Enum


class Cause(Enum):
    LAYOUT = "layout"
    WEIGHTS = "weights"
    CHECKSUM = "checksum"
    PEER_DOWN = "peer_down"
    TIMEOUT = "timeout"
    BAD_PAGES = "bad_pages"
    ABORTED = "aborted"
    TRANSPORT = "transport"
    OTHER = "other"

    def reason(self, text: str) -> str:
        return f"[{self.value}] {text}"


_STATED = re.compile(rf"\[({'|'.join(cause.value for cause in Cause)})\] ")


def stated_cause(reason: str) -> Cause | None:
    """The first counts, as the text after it may quote a client. SGLang's reasons state none."""
    stated = _STATED.search(reason)
    return Cause(stated[1]) if stated else None
