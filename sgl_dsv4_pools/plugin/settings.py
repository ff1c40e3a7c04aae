"""Our flags and their environment twins. A flag wins over its twin."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import boolean, fraction, whole_number
from sgl_dsv4_pools.geometry.host import DEFAULT_WINDOW_FRACTION, MAX_WINDOW_FRACTION

POOLS, HANDOFF, GATHER, BEST_FIT, PAIRING = "pools", "handoff", "gather", "best-fit", "pairing"
HOST, HOST_SHARING, INDEXER = "host", "host-sharing", "indexer"
FEATURES = (POOLS, HANDOFF, GATHER, BEST_FIT, PAIRING, HOST, HOST_SHARING, INDEXER)
OPTIONAL_FEATURES = FEATURES[1:]
DEFAULT_STAGING_MB = 64
MAX_STAGING_MB = 16384
DEFAULT_SCRATCH_MB = 256
MAX_SCRATCH_MB = 65536


@dataclass(frozen=True)
class Settings:
    enabled: bool = False
    disabled: frozenset[str] = frozenset()
    staging_mb: int | None = None  # None where the operator did not say
    host_window_fraction: float | None = None
    host_memory_fraction: float | None = None  # SGLang's flag, which it forgets beside a size
    indexer: bool = False
    indexer_scratch_mb: int | None = None

    @property
    def scratch_bytes(self) -> int:
        return (self.indexer_scratch_mb or DEFAULT_SCRATCH_MB) << 20

    @property
    def staging_bytes(self) -> int:
        return (DEFAULT_STAGING_MB if self.staging_mb is None else self.staging_mb) << 20


def _features(text: str, source: str) -> frozenset[str]:
    names = frozenset(text.lower().replace("_", "-").replace(",", " ").split())
    if unknown := sorted(names - set(OPTIONAL_FEATURES)):
        raise ConfigError(
            f"{source} cannot turn off {unknown[0]!r}. Choose from {', '.join(OPTIONAL_FEATURES)}."
        )
    return names


def _staging_mb(text: str, source: str) -> int:
    return whole_number(text, f"{source} (MiB)", 0, MAX_STAGING_MB)


def _scratch_mb(text: str, source: str) -> int:
    return whole_number(text, f"{source} (MiB)", 4, MAX_SCRATCH_MB)


def _window_fraction(text: str, source: str) -> float:
    return fraction(text, source, MAX_WINDOW_FRACTION)


class Option(NamedTuple):
    flag: str
    parse: Callable[[str, str], Any]
    argparse_options: Mapping[str, Any]

    @property
    def dest(self) -> str:
        return self.flag[2:].replace("-", "_")

    @property
    def variable(self) -> str:
        return f"SGLANG_{self.dest.upper()}"


OPTIONS = {
    "enabled": Option(
        "--enable-dsv4-pools",
        boolean,
        {"action": "store_true", "help": "Serve DeepSeek-V4 on sgl-dsv4-pools."},
    ),
    "disabled": Option(
        "--dsv4-pools-disable",
        _features,
        {
            "nargs": "+",  # so that a YAML list works as well as "a,b"
            "metavar": "FEATURE,...",
            "help": f"Features to turn off: {', '.join(OPTIONAL_FEATURES)}.",
        },
    ),
    "staging_mb": Option(
        "--dsv4-pools-staging-mb",
        _staging_mb,
        {
            "metavar": "MIB",
            "help": f"Gather buffer of a prefill rank (default {DEFAULT_STAGING_MB}; 0 for off).",
        },
    ),
    "host_window_fraction": Option(
        "--dsv4-pools-host-window-fraction",
        _window_fraction,
        {
            "metavar": "FRACTION",
            "help": f"Share of host bytes for windows (default {DEFAULT_WINDOW_FRACTION}).",
        },
    ),
    "indexer": Option(
        "--dsv4-pools-indexer",
        boolean,
        {"action": "store_true", "help": "Use the bounded c4 indexer, with fused verify."},
    ),
    "indexer_scratch_mb": Option(
        "--dsv4-pools-indexer-scratch-mb",
        _scratch_mb,
        {"metavar": "MIB", "help": f"Scratch of one indexer call (default {DEFAULT_SCRATCH_MB})."},
    ),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sgl-dsv4-pools")
    for option in OPTIONS.values():
        group.add_argument(option.flag, default=None, **option.argparse_options)


def given_flags(namespace: argparse.Namespace) -> dict[str, str]:
    """Our flags as typed. Another program's parser may not have had them."""
    values = {option.flag: getattr(namespace, option.dest, None) for option in OPTIONS.values()}
    return {
        flag: ",".join(value) if isinstance(value, list) else str(value)
        for flag, value in values.items()
        if value is not None
    }


def read_settings(flags: Mapping[str, str], environment: Mapping[str, str]) -> Settings:
    def read(option: Option) -> Any:
        if option.flag in flags:
            return option.parse(flags[option.flag], option.flag)
        text = environment.get(option.variable, "")
        return option.parse(text, option.variable) if text.strip() else None

    if not read(OPTIONS["enabled"]):
        return Settings()
    values = {name: read(option) for name, option in OPTIONS.items()}
    if values["indexer_scratch_mb"] and not values["indexer"]:
        raise ConfigError(
            "--dsv4-pools-indexer-scratch-mb bounds our indexer alone. Add --dsv4-pools-indexer."
        )
    return Settings(**{name: value for name, value in values.items() if value is not None})
