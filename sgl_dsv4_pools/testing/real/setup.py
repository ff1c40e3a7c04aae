"""The flags and environment under which SGLang's V4 class repeats itself bit for bit."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.geometry.model import ModelShape, load_model
from sgl_dsv4_pools.testing.model import SMALL_SERVER, WITHOUT_FLASHINFER, loopback_environment

# Names a file that holds an entry's name: the server then spoils the first such entry.
SPOIL_FILE_VARIABLE = "DSV4_REAL_SPOIL_FILE"
# Or it holds one of these, for the part of a hit's SWA page that the host tier leaves out or keeps.
UNREAD_BYTES, READ_BYTES = "unread", "read"
# If set, the server waits for each prefill pass and logs its time on the GPU.
TIME_PREFILL_VARIABLE = "DSV4_REAL_TIME_PREFILL"
NO_DECODER_REPLAY = "--no-enable-decoder-swa-bounded-replay"


class Real(NamedTuple):
    weights: Path
    shares_gpu: bool = True  # with other servers

    def flags(self, folder: Path) -> list[str]:
        flags = ["--model-path", str(self.weights), "--max-total-tokens", "32768"]
        if self.shares_gpu:  # a server takes what its neighbours allocate meanwhile for its own
            flags += ["--mem-fraction-static", "0.95", "--disable-custom-all-reduce"]
        flags += [*SMALL_SERVER, *WITHOUT_FLASHINFER]
        if load_model(self.weights).kv_source_layers:
            # On Hopper, stock SGLang's V4.1 does not repeat itself in chunks of 600 tokens or more.
            flags += ["--chunked-prefill-size", "512"]
        return flags

    def variables(self, backend: str | None) -> dict[str, str]:
        return loopback_environment(Path(__file__).with_name("site"), "cuda", backend) | {
            "SGLANG_TOPK_V2_MODE": "2",  # of equal scores, the same keys every time
            # V4.1 starts to pad its last layers' rows for these graphs after its first long prompt.
            "SGLANG_DSV4_DECODER_TAIL_GRAPH_MAX_ROWS": "0",
            "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",  # every shape takes over ten minutes
            # Inductor times several forms of a reduction, and two servers may keep different ones.
            "TORCHINDUCTOR_DETERMINISTIC": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool of workers can hang
            "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": str(not self.shares_gpu),
        }


def flags_for(shape: ModelShape) -> list[str]:
    """SGLang's default replay cannot serve a V4.1 that is cut off among its ratio-2 layers."""
    if shape.kv_source_layers and 2 in shape.ratios[max(shape.kv_source_layers) + 1 :]:
        return [NO_DECODER_REPLAY]
    return []


def asks_for_dspark(words: Sequence[str]) -> bool:
    return any(word.rpartition("=")[2].upper() == "DSPARK" for word in words)
