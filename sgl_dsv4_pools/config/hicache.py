"""The settings under which the host tier does less, for a server and for `plan` alike."""

import re
from collections.abc import Mapping

from sgl_dsv4_pools.config.features import NO_SWA_PAGES, STORAGE_BACKENDS
from sgl_dsv4_pools.config.flags import Lookup
from sgl_dsv4_pools.config.releases import FULL_RELEASE, gets_every_feature

ENCODER_REPLAY = "--enable-encoder-swa-bounded-replay"
TORCH_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def why_stock_path(setting: Lookup, release: str) -> str | None:
    """Then SGLang builds the tier and sizes it too."""
    is_older = not gets_every_feature(release)
    return _first(
        {
            f"encoder replay before SGLang {FULL_RELEASE}": is_older and setting(ENCODER_REPLAY),
            "SGLANG_HUGEPAGE_SIZE": setting("SGLANG_HUGEPAGE_SIZE"),
        }
    )


def why_stock_pools(setting: Lookup) -> str | None:
    """Then each rank has SGLang's host pools, sized by our flags."""
    if not (backend := setting("--hicache-storage-backend")):
        return None
    scheme, mode = "--hicache-storage-key-scheme", "--hicache-host-memory-mode"
    return _first(
        {
            f"the {backend} storage backend": backend not in STORAGE_BACKENDS,
            f"{scheme} unified": setting(scheme) == "unified",
            f"{mode} buffer_only": setting(mode) == "buffer_only",
        }
    )


def why_untrimmed(setting: Lookup) -> str | None:
    """Then the tier does not trim SWA pages."""
    return _first(
        {
            NO_SWA_PAGES: setting(ENCODER_REPLAY),
            "a storage backend holds whole pages": setting("--hicache-storage-backend"),
        }
    )


def why_unmappable(setting: Lookup) -> str | None:
    """Then the GPUs cannot exchange pages, so each pins all of a shared copy."""
    own_pool, saver = "SGLANG_MOONCAKE_CUSTOM_MEM_POOL", "--enable-memory-saver"
    torch_options = ",".join(setting(name) or "" for name in TORCH_ALLOCATOR)
    cause = _first(
        {
            saver: setting(saver),
            own_pool: setting(own_pool) not in (None, "INTRA_NODE_NVLINK"),
            "expandable_segments": re.search(r"expandable_segments\s*:\s*True", torch_options),
        }
    )
    return cause and f"pools under {cause} cannot be mapped"


def _first(cases: Mapping[str, object]) -> str | None:
    return next((case for case, holds in cases.items() if holds), None)
