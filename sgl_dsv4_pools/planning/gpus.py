"""The GPUs that V4 is served on."""

import re
from typing import NamedTuple

from sgl_dsv4_pools.launchfiles.launch import DEFAULT_CHUNK_TOKENS, HOPPER, SM100, SM120

_LARGE_GPU_MIB = 160 << 10
_GENERATIONS = {HOPPER: r"g?h\d{2,3}", SM100: r"g?b[123]00", SM120: r"rtx.?(pro|5\d{3})"}


class Gpu(NamedTuple):
    memory_mib: int  # as nvidia-smi gives it
    a_node: int

    @property
    def chunk_tokens(self) -> int:
        """SGLang's default."""
        is_large = self.memory_mib >= _LARGE_GPU_MIB
        return 2 * DEFAULT_CHUNK_TOKENS if is_large else DEFAULT_CHUNK_TOKENS


GPUS = {
    "h100": Gpu(81_559, 8),
    "h200": Gpu(143_771, 8),
    "b200": Gpu(183_359, 8),
    "b300": Gpu(275_040, 8),
    "gb200": Gpu(189_471, 4),
    "gb300": Gpu(284_208, 4),
}


def generation_of(name: str) -> str | None:
    return next((kind for kind, pattern in _GENERATIONS.items() if re.match(pattern, name)), None)
