"""Which features a planned server would get, as far as its settings show."""

from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.availability import ServerKind, reasons_off
from sgl_dsv4_pools.config.hicache import why_stock_path, why_unmappable
from sgl_dsv4_pools.launchfiles.launch import ROLES
from sgl_dsv4_pools.planning.capacity import Capacity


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
        pp_size=launch["--pp-size"],
        may_store=bool(has_host and launch["--hicache-storage-backend"]),
    )
    stock_path, stock_pools = why_stock_path(launch.value), capacity.why_stock_pools
    own_pools = stock_pools and f"SGLang's own host pools are used with {stock_pools}"
    unmappable = why_unmappable(launch.value)
    found_later = {
        features.HOST: own_pools if stock_path else None,
        features.HOST_SHARING: own_pools,
        features.HOST_EXCHANGE: own_pools or unmappable,
        features.SPARSE_SWA: own_pools,
        features.MAPPED: None if launch.plugin.map_fabric else unmappable,
    }
    off = {name: reason for name, reason in found_later.items() if reason}
    return off | reasons_off(launch.plugin, kind)
