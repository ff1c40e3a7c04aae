"""Reading the JSON files that users hand us."""

import json
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.geometry.errors import ConfigError


def read_json(path: Path, limit_mib: int) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read((limit_mib << 20) + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit_mib << 20:
        raise ConfigError(f"{path} is over the limit of {limit_mib} MiB. Is it the right file?")
    return parse_json(data, str(path))


def parse_json(data: bytes, source: str) -> Any:
    try:
        return json.loads(data)  # given bytes, it takes a BOM and UTF-16 in its stride
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{source} is not valid JSON: {error}") from None


def whole_number(value: object, what: str, low: int, high: int) -> int:
    """`value` as an int, also where it was saved as "43" or 43.0."""
    number = float("nan")
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        try:
            number = float(value)
        except (ValueError, OverflowError):
            number = float("nan")
    if not (number.is_integer() and low <= number <= high):
        raise ConfigError(
            f"{what} must be a whole number from {low:,} to {high:,}, got {repr(value)[:40]}"
        )
    return int(number)
