"""Which features a planned server would get, as far as its settings show."""

from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.availability import ServerKind, reasons_off
from sgl_dsv4_pools.config.hicache import ENCODER_REPLAY, why_unmappable, why_untrimmed
from sgl_dsv4_pools.launchfiles.launch import ROLES, Launch
from sgl_dsv4_pools.planning.capacity import Capacity
from sgl_dsv4_pools.planning.plan_settings import FORCE_MISS


def why_no_reuse(launch: Launch) -> str | None:
    # Decode's own flag for its cache overrides the second.
    settings = (FORCE_MISS,) if launch.role == "decode" else (FORCE_MISS, "--disable-radix-cache")
    return next(filter(launch.lookup, settings), None)


def features_off(capacity: Capacity) -> dict[str, str]:
    """Each with its reason, in the words of a server's start-up line."""
    launch = capacity.launch
    roles = frozenset(ROLES) & {launch.role}
    has_host = launch[features.HICACHE] and launch.role != "decode"
    kind = ServerKind(
        release=capacity.release,
        roles=frozenset(ROLES) if roles and launch.lookup("--enable-pd-role-switch") else roles,
        backend=launch.backend,
        hisparse=launch["--enable-hisparse"],
        hicache=has_host,
        attn_tp_size=launch.attn_tp,
        decode_radix=launch[features.DECODE_RADIX],
        checksum=launch[features.KV_CHECKSUM],
        dp_size=launch.attn_dp * launch.replicas,
        attn_cp_size=launch.attn_cp,
        pp_size=launch["--pp-size"],
        may_store=bool(has_host and launch["--hicache-storage-backend"]),
        reuses_prefixes=not why_no_reuse(launch),
        rust_server=bool(launch.lookup("SGLANG_RUST_SERVER")),
    )
    stock_path, stock_pools = capacity.why_stock_path, capacity.why_stock_pools
    own_pools = stock_pools and f"SGLang's own host pools are used with {stock_pools}"
    unmappable = why_unmappable(launch.value)
    is_unshared = features.HOST_SHARING in launch.plugin.disabled and launch.attn_tp > 1
    spans_nodes = launch["--nnodes"] > kind.dp_size * kind.pp_size
    unshared = features.UNSHARED if is_unshared or spans_nodes else None
    found_later = {
        features.HOST: own_pools if stock_path else None,
        features.HOST_SHARING: own_pools,
        features.NEIGHBOURS: own_pools or unshared,
        features.HOST_DIR: own_pools or unshared,
        features.HOST_EXCHANGE: own_pools or unmappable,
        features.SWA_TRIM: own_pools or why_untrimmed(launch.lookup),
        features.SPARSE_SWA: own_pools or (launch[ENCODER_REPLAY] and features.NO_SWA_PAGES),
        features.MAPPED: None if launch.plugin.map_fabric else unmappable,
    }
    off = {name: reason for name, reason in found_later.items() if reason}
    return off | reasons_off(launch.plugin, kind)
