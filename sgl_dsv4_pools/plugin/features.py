"""Which features a server gets, and why it does not get the others. Pure."""

from dataclasses import dataclass

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.plugin.settings import (
    BEST_FIT,
    FEATURES,
    GATHER,
    HANDOFF,
    HOST,
    HOST_SHARING,
    INDEXER,
    OPTIONAL_FEATURES,
    OPTIONS,
    PAIRING,
    Settings,
)

TESTED_RELEASES = ("0.5.21", "0.5.23", "1.0.1")
FULL_RELEASE = "1.0.1"
BACKENDS = ("nixl", "mooncake")


@dataclass(frozen=True)
class Server:
    release: str
    roles: frozenset[str] = frozenset()  # "prefill", "decode", both under role switching, or none
    backend: str = "mooncake"
    hisparse: bool = False
    hicache: bool = False
    attn_tp_size: int = 1
    untested_platform: str | None = None


def has_handoff_seams(release: str) -> bool:
    """A source build, which calls itself 0.0.0, is taken to be new; its seams will tell."""
    return not release.startswith("0.") or release.startswith("0.0.0")


def refuse_unavailable(settings: Settings, release: str) -> None:
    asked = (
        (settings.staging_mb, OPTIONS["staging_mb"], "the gather"),
        (settings.host_window_fraction, OPTIONS["host_window_fraction"], "the host tier"),
        (settings.indexer, OPTIONS["indexer"], "the bounded indexer"),
    )
    for value, option, feature in asked:
        if value and not has_handoff_seams(release):
            raise ConfigError(
                f"{option.flag} asks for {feature}, which needs SGLang {FULL_RELEASE}; "
                f"this is {release}. Drop the flag (and {option.variable}), or upgrade."
            )


def reasons_off(settings: Settings, server: Server) -> dict[str, str]:
    """The features that this server goes without, each with the first reason that holds."""
    sending, host = (HANDOFF, GATHER), (HOST, HOST_SHARING)
    rules = (
        (server.untested_platform, FEATURES, f"{server.untested_platform} keeps SGLang's own path"),
        (not has_handoff_seams(server.release), OPTIONAL_FEATURES, f"needs SGLang {FULL_RELEASE}"),
        ("prefill" not in server.roles, sending, "for PD prefill"),
        ("decode" not in server.roles, (BEST_FIT,), "for PD decode"),
        (not server.roles, (PAIRING,), "for PD servers"),
        (not server.hicache, host, "for --enable-hierarchical-cache"),
        (server.attn_tp_size == 1, (HOST_SHARING,), "for attention TP"),
        (not settings.indexer, (INDEXER,), "for --dsv4-pools-indexer"),
        (server.hisparse, OPTIONAL_FEATURES, "HiSparse keeps SGLang's own path"),
        (
            server.backend not in BACKENDS,
            (*sending, PAIRING),
            f"{server.backend} keeps SGLang's own path",
        ),
        (True, settings.disabled, "--dsv4-pools-disable"),
        (HANDOFF in settings.disabled, (GATHER,), "--dsv4-pools-disable"),
        (HOST in settings.disabled, host, "--dsv4-pools-disable"),
        (not settings.staging_bytes, (GATHER,), "--dsv4-pools-staging-mb 0"),
    )
    reasons: dict[str, str] = {}
    for holds, features, reason in rules:
        for feature in features if holds else ():
            reasons.setdefault(feature, reason)
    return {feature: reasons[feature] for feature in FEATURES if feature in reasons}
