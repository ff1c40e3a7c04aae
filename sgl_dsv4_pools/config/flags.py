"""Our flags and their environment variables. A flag wins over its variable.

A new flag is one field of `Settings`. The server's parser, the variable and `check` follow from it.
"""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from sgl_dsv4_pools.config.features import (
    CHECKSUM,
    GATHER,
    HOST,
    HOST_DIR,
    INDEXER,
    MAPPED,
    OPTIONAL_FEATURES,
    RETRACTION,
    SHARD,
)
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import boolean, fraction, whole_number
from sgl_dsv4_pools.geometry.host_budget import MAX_SWA_FRACTION
from sgl_dsv4_pools.geometry.model import MAX_LAYERS

DEFAULT_STAGING_MB, MAX_STAGING_MB = 256, 16384
DEFAULT_SCRATCH_MB, MAX_SCRATCH_MB = 256, 65536
DEFAULT_RETRACTION_MB, MAX_RETRACTION_MB = 8192, 1 << 22

Parse = Callable[[str, str], object]  # the text, and the flag or variable that it came from
Lookup = Callable[[str], Any]  # the value of one of SGLang's flags or variables, or None


class Option(NamedTuple):
    flag: str
    parse: Parse
    asks_for: str | None  # the feature without which it is refused
    argparse_options: Mapping[str, Any]

    @property
    def dest(self) -> str:
        return self.flag[2:].replace("-", "_")

    @property
    def variable(self) -> str:
        return f"SGLANG_{self.dest.upper()}"


def _flag(
    flag: str, parse: Parse, asks_for: str | None = None, default: object = None, **options: str
) -> Any:
    return field(default=default, metadata={"option": Option(flag, parse, asks_for, options)})


def _features(text: str, source: str) -> frozenset[str]:
    names = frozenset(text.lower().replace("_", "-").replace(",", " ").split())
    if unknown := sorted(names - set(OPTIONAL_FEATURES)):
        raise ConfigError(
            f"{source} cannot turn off {unknown[0]!r}. Choose from {', '.join(OPTIONAL_FEATURES)}."
        )
    return names


def _mib(least: int, most: int) -> Parse:
    return lambda text, source: whole_number(text, f"{source} (MiB)", least, most)


def _folder(text: str, source: str) -> str:
    if not text.strip():
        raise ConfigError(f"{source} is empty. Name a folder on a tmpfs, such as /dev/shm/dsv4.")
    return os.path.expanduser(text.strip())


def _layers(text: str, source: str) -> tuple[int, ...] | str:
    words = text.lower().replace(",", " ").split() or [""]
    if words == ["all"]:
        return "all"
    what = f"{source} (all, or numbers of layers)"
    return tuple(whole_number(word, what, 0, MAX_LAYERS) for word in words)


@dataclass(frozen=True)
class Settings:
    """None where the operator did not say."""

    enabled: bool = _flag(
        "--enable-dsv4-pools",
        boolean,
        default=False,
        action="store_true",
        help="Serve DeepSeek-V4 on sgl-dsv4-pools.",
    )
    disabled: frozenset[str] = _flag(
        "--dsv4-pools-disable",
        _features,
        default=frozenset(),
        nargs="+",  # so that a YAML list works as well as "a,b"
        metavar="FEATURE,...",
        help=f"Features to turn off: {', '.join(OPTIONAL_FEATURES)}.",
    )
    staging_mb: int | None = _flag(
        "--dsv4-pools-staging-mb",
        _mib(0, MAX_STAGING_MB),
        GATHER,
        metavar="MIB",
        help=f"Gather buffer of a prefill rank (default {DEFAULT_STAGING_MB}; 0 for off).",
    )
    host_window_fraction: float | None = _flag(
        "--dsv4-pools-host-window-fraction",
        lambda text, source: fraction(text, source, MAX_SWA_FRACTION),
        HOST,
        metavar="FRACTION",
        help="The share of host bytes reserved for SWA pages (default: stock SGLang's).",
    )
    host_dir: str | None = _flag(
        "--dsv4-pools-host-dir",
        _folder,
        HOST_DIR,
        metavar="DIR",
        help="Keep the host tier in this folder of a tmpfs, where it outlives the server.",
    )
    indexer: bool = _flag(
        "--dsv4-pools-indexer",
        boolean,
        INDEXER,
        default=False,
        action="store_true",
        help="Use the bounded c4 indexer, with fused verify.",
    )
    indexer_scratch_mb: int | None = _flag(
        "--dsv4-pools-indexer-scratch-mb",
        _mib(4, MAX_SCRATCH_MB),
        metavar="MIB",
        help=f"Scratch of one indexer call (default {DEFAULT_SCRATCH_MB}).",
    )
    retraction_mb: int | None = _flag(
        "--dsv4-pools-retraction-mb",
        _mib(0, MAX_RETRACTION_MB),
        RETRACTION,
        metavar="MIB",
        help="Most host memory for a decode TP group's retracted requests "
        f"(default {DEFAULT_RETRACTION_MB}; 0 for off).",
    )
    host_memory_fraction: float | None = _flag(
        "--dsv4-pools-host-memory-fraction",
        fraction,
        HOST,
        metavar="FRACTION",
        help="As --hicache-host-memory-fraction, for a launcher that reads SGLang's flags itself.",
    )
    checksum_share: float | None = _flag(
        "--dsv4-pools-checksum-share",
        fraction,
        CHECKSUM,
        metavar="FRACTION",
        help="Share of prefill's requests that --disaggregation-enable-kv-checksum checks "
        "(default 1).",
    )
    map_fabric: bool = _flag(
        "--dsv4-pools-map-fabric",
        boolean,
        MAPPED,
        default=False,
        action="store_true",
        help="Also map decode's pool across the nodes of an NVLink domain. Set it on both sides.",
    )
    shard_kv: bool = _flag(
        "--dsv4-pools-shard-kv",
        boolean,
        SHARD,
        default=False,
        action="store_true",
        help="Split the c4 pages over the attention-TP ranks. Turns --dsv4-pools-indexer on.",
    )
    shard_replicate_queries: tuple[int, ...] | str | None = _flag(
        "--dsv4-pools-shard-replicate-queries",
        _layers,
        SHARD,
        nargs="+",
        metavar="LAYER,...|all",
        help="On these c4 layers move queries to the records. Results are not bitwise identical.",
    )
    shard_stride: int | None = _flag(
        "--dsv4-pools-shard-stride",
        lambda text, source: whole_number(text, source, 1, MAX_LAYERS),
        SHARD,
        metavar="N",
        help="Select keys on every Nth c4 layer only (default 1). It changes the answers.",
    )

    @property
    def scratch_bytes(self) -> int:
        return (self.indexer_scratch_mb or DEFAULT_SCRATCH_MB) << 20

    @property
    def retraction_bytes(self) -> int:
        return (DEFAULT_RETRACTION_MB if self.retraction_mb is None else self.retraction_mb) << 20

    @property
    def staging_bytes(self) -> int:
        return (DEFAULT_STAGING_MB if self.staging_mb is None else self.staging_mb) << 20


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Settings) if f.metadata}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sgl-dsv4-pools")
    for option in OPTIONS.values():
        group.add_argument(option.flag, default=None, **option.argparse_options)


def given_flags(namespace: argparse.Namespace) -> dict[str, str]:
    """Our flags as typed. Another program's parser may not have had them."""
    values = {option.flag: getattr(namespace, option.dest, None) for option in OPTIONS.values()}
    return {
        flag: ",".join(map(str, value)) if isinstance(value, list) else str(value)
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
    for name in ("shard_replicate_queries", "shard_stride"):
        if values[name] and not values["shard_kv"]:
            raise ConfigError(f"{OPTIONS[name].flag} is for sharded KV. Add --dsv4-pools-shard-kv.")
    values["indexer"] = values["indexer"] or values["shard_kv"]
    if values["indexer_scratch_mb"] and not values["indexer"]:
        raise ConfigError(
            "--dsv4-pools-indexer-scratch-mb bounds our indexer alone. Add --dsv4-pools-indexer."
        )
    return Settings(**{name: value for name, value in values.items() if value is not None})
