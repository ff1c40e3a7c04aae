"""Sizes as people type them."""

import re
from decimal import Decimal

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.host_budget import GB

# A comma only groups thousands: "1,83" and "1,830" would otherwise be a coin toss.
_QUANTITY = re.compile(r"\+?(\d{1,3}(?:,\d{3})+|\d[\d_]*\.?\d*|\.\d+)(e\d{1,2})?\s*([a-z]*)")
_BYTES = {"": GB, "b": 1} | {
    f"{prefix}{ending}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_TOKENS = {"": 1, "k": 1 << 10, "ki": 1 << 10, "m": 1 << 20, "mi": 1 << 20}
MAX_BYTES, MAX_TOKENS = 1000 * 10**12, 1 << 34


def parse_bytes(text: str, what: str, least: int = 1) -> int:
    """A bare number is decimal GB."""
    size = _parse(text, _BYTES)
    if size is None or not least <= size <= MAX_BYTES:
        raise ConfigError(
            f"{what} must be a size {'above' if least else 'from'} 0 and up to 1,000 TB, such as "
            f"160, 160GB or 1.83TiB; got {text[:40]!r}"
        )
    return size


def parse_tokens(text: str, what: str) -> int:
    """k and M are powers of two, as in context lengths."""
    count = _parse(text, _TOKENS)
    if count is None or not 1 <= count <= MAX_TOKENS:
        raise ConfigError(
            f"{what} must be from 1 to {MAX_TOKENS:,} tokens, such as 131072, 128k or 1M; "
            f"got {text[:40]!r}"
        )
    return count


def _parse(text: str, units: dict[str, int]) -> int | None:
    match = _QUANTITY.fullmatch(text.strip().lower()) if len(text) < 40 else None
    if match is None or match[3] not in units:
        return None
    return int(Decimal(re.sub("[,_]", "", match[1]) + (match[2] or "")) * units[match[3]])


def show_bytes(size: float) -> str:
    for unit, name in ((GB, "GB"), (10**6, "MB")):
        if size >= unit:
            return f"{size / unit:,.2f}".rstrip("0").rstrip(".") + f" {name}"
    return f"{size:,.0f} B"
