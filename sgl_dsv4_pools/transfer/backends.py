"""The manager class for a backend."""

from collections.abc import Mapping

from sgl_dsv4_pools.transfer.manager import HandoffOptions
from sgl_dsv4_pools.transfer.mooncake import MooncakeManager
from sgl_dsv4_pools.transfer.nixl import NixlManager


def manager_class(backend: str, staging_bytes: int, metric_labels: Mapping[str, str]) -> type:
    """SGLang calls the constructor, so our options travel on the class."""
    base = NixlManager if backend == "nixl" else MooncakeManager
    return type(base.__name__, (base,), {"options": HandoffOptions(staging_bytes, metric_labels)})
