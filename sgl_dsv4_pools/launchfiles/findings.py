"""What `check` reports."""

from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "note"]


class Finding(NamedTuple):
    severity: Severity  # only an error would break the deployment
    place: str
    message: str  # the cause, then the fix
    variants: tuple[str, ...] = ()
