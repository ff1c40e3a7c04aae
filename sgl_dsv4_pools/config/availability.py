"""Which features a server gets, and why it does not get the others."""

from dataclasses import dataclass

from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.features import BACKENDS, FEATURES, GATHER, POOLS, RETRACTION
from sgl_dsv4_pools.config.flags import OPTIONS, Settings
from sgl_dsv4_pools.config.releases import FULL_RELEASE, gets_every_feature, is_at_least
from sgl_dsv4_pools.geometry.errors import ConfigError


@dataclass(frozen=True)
class ServerKind:
    release: str
    roles: frozenset[str] = frozenset()  # "prefill", "decode", both under role switching, or none
    backend: str = "mooncake"
    hisparse: bool = False
    hicache: bool = False
    attn_tp_size: int = 1
    decode_radix: bool = False
    checksum: bool = False
    dp_size: int = 1
    pp_size: int = 1
    attn_cp_size: int = 1
    on_gpu: bool = True
    untested_platform: str | None = None
    may_store: bool = False  # it has a storage backend, or one could be attached
    reuses_prefixes: bool = True
    rust_server: bool = False


def refuse_unavailable(settings: Settings, release: str) -> None:
    for name, option in reversed(OPTIONS.items()):  # a flag before any that it turns on
        if (
            option.asks_for
            and getattr(settings, name)
            and not is_at_least(release, FEATURES[option.asks_for].since)
        ):
            raise ConfigError(
                f"{option.flag} asks for {FEATURES[option.asks_for].title}, which needs SGLang "
                f"{FULL_RELEASE}; this is {release}. Drop the flag (and {option.variable}), "
                "or upgrade."
            )


def reasons_off(settings: Settings, server: ServerKind) -> dict[str, str]:
    """The features that this server goes without, each with the first reason that holds."""
    reasons = {name: _reason_off(name, settings, server) for name in FEATURES}
    return {name: reason for name, reason in reasons.items() if reason}


def _reason_off(name: str, settings: Settings, server: ServerKind) -> str | None:
    feature, own_path = FEATURES[name], "keeps SGLang's own path"
    has = {
        features.PREFILL: "prefill" in server.roles,
        features.DECODE: "decode" in server.roles,
        features.PD: bool(server.roles),
        features.PREFILLING: server.roles != {"decode"},
        features.HICACHE: server.hicache,
        features.STORAGE: server.may_store,
        features.ATTENTION_TP: server.attn_tp_size > 1,
        features.ASKED_INDEXER: settings.indexer,
        features.DECODE_RADIX: server.decode_radix,
        features.KV_CHECKSUM: server.checksum,
        features.OLDER: not gets_every_feature(server.release),
        features.DP: server.dp_size > 1,
        features.ASKED_SHARDS: settings.shard_kv,
        features.WHOLE_PREFILL: not (settings.shard_kv and "prefill" in server.roles),
        features.GPU: server.on_gpu,
        features.ASKED_DIR: settings.host_dir is not None,
        features.NEIGHBOURED: server.dp_size > 1 or settings.host_dir is not None,
        features.NO_CP: server.attn_cp_size == 1,
        features.NAMED_WEIGHTS: features.STORAGE_CHECK not in settings.disabled,
        features.ONE_ROLE: len(server.roles) <= 1,
        features.RADIX: server.reuses_prefixes,
        features.CONTROLLER: not server.rust_server,
        features.ONE_STAGE: server.pp_size == 1,
    }
    rules = (
        (server.untested_platform, f"{server.untested_platform} {own_path}"),
        (not is_at_least(server.release, feature.since), f"needs SGLang {FULL_RELEASE}"),
        *((not has[kind], f"for {kind}") for kind in feature.serves),
        (name != POOLS and server.hisparse, f"HiSparse {own_path}"),
        (feature.needs_backend and server.backend not in BACKENDS, f"{server.backend} {own_path}"),
        (_is_disabled(name, settings), OPTIONS["disabled"].flag),
        (name == GATHER and not settings.staging_bytes, f"{OPTIONS['staging_mb'].flag} 0"),
        (
            name == RETRACTION and not settings.retraction_bytes,
            f"{OPTIONS['retraction_mb'].flag} 0",
        ),
    )
    return next((reason for holds, reason in rules if holds), None)


def _is_disabled(name: str, settings: Settings) -> bool:
    whole = FEATURES[name].part_of
    return name in settings.disabled or (whole is not None and _is_disabled(whole, settings))
