"""What was typed after `dsv4-pools plan`, and which of a file's servers each part is for."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from sgl_dsv4_pools.geometry.host_budget import GB

HICACHE = "--enable-hierarchical-cache"
_FOR_HOST_TIER = (HICACHE, "--hicache-", "--dsv4-pools-host-")
_FOR_DECODE = ("--disaggregation-decode-", "--dsv4-pools-retraction-")
# Prefill and decode must agree on these.
_FOR_BOTH_ROLES = (
    *("--speculative-", "--enable-deepseek-v4-fp4-indexer", "--dsv4-attn-backend"),
    *("--disaggregation-transfer-backend", "--disaggregation-enable-kv-checksum"),
    *("--context-length", "--dsv4-pools-disable", "--dsv4-pools-map-fabric"),
)


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """None where nothing was typed."""

    model: str | None = None
    gpu: str | None = None
    tokens: int | None = None
    budget_bytes: int | None = None
    headroom_bytes: int = GB
    prompt_tokens: int | None = None
    host_gb: int | None = None  # 0 takes a file's size away
    node_bytes: int | None = None
    dram_share: float | None = None
    fills_node: bool = True  # with the largest host tier, where nothing else gives a size
    settings: dict[str, str] = field(default_factory=dict)  # SGLang's flags and variables

    def for_role(self, role: str, chosen_role: str, roles: Collection[str]) -> "PlanOptions":
        """`roles` are all of the deployment's. What has no role of its own is the chosen one's."""
        has_host = role != "decode" or set(roles) == {"decode"}

        def applies(name: str) -> bool:
            if not name.startswith("--") or name.startswith(_FOR_BOTH_ROLES):
                return True
            if name.startswith(_FOR_HOST_TIER):
                return has_host
            is_decodes = name.startswith(_FOR_DECODE) and "decode" in roles
            return role == ("decode" if is_decodes else chosen_role)

        own = replace(self, settings={n: text for n, text in self.settings.items() if applies(n)})
        return own if has_host else replace(own, host_gb=None, node_bytes=None)

    def facts_only(self) -> "PlanOptions":
        """Without those that would change a file's server."""
        return replace(self, host_gb=None, node_bytes=None, prompt_tokens=None, settings={})
