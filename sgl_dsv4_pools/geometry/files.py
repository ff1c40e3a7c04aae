"""Reading the files that users hand us."""

import json
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.geometry.errors import ConfigError

TRUE_WORDS = ("1", "true", "yes", "y", "on")


def read_json(path: Path, limit_mib: int) -> Any:
    return parse_json(read_bytes(path, limit_mib), str(path))


def read_bytes(path: Path, limit_mib: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read((limit_mib << 20) + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit_mib << 20:
        raise ConfigError(f"{path} is over the limit of {limit_mib} MiB. Is it the right file?")
    return data


def decode_text(data: bytes, source: str) -> str:
    text = data.decode(json.detect_encoding(data), "replace")
    if "\0" in text:
        raise ConfigError(f"{source} is not a text file. Is it the right file?")
    return text


def parse_json(data: bytes | str, source: str) -> Any:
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


def fraction(value: object, what: str, high: float = 1.0) -> float:
    """`value` as a share above 0, typed as 0.8 or 80%."""
    text = str(value).strip()
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = float("nan")
    if not 0 < share <= high:
        most = f"{high:g} ({high:.0%})" if high <= 1 else f"{high:g}"
        raise ConfigError(f"{what} must be above 0 and at most {most}, got {text[:40]!r}")
    return share


def boolean(text: str, what: str) -> bool:
    """In every spelling that SGLang takes."""
    word = text.strip().lower()
    if word not in (*TRUE_WORDS, "0", "false", "no", "n", "off"):
        raise ConfigError(f"{what} must be 1 or 0, got {text[:40]!r}")
    return word in TRUE_WORDS
