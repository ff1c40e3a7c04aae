"""The files, flags and environment with which SGLang serves the weightless model."""

import json
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.testing.model import (
    FIRST_TOKEN,
    SMALL_SERVER,
    WITHOUT_FLASHINFER,
    cache_config,
    loopback_environment,
)

# Names a file that holds an entry's name: the model then flips one bit in those buffers.
FLIP_FILE_VARIABLE = "DSV4_WEIGHTLESS_FLIP_FILE"
# The bytes that a rank has for its KV cache, in place of what the machine has free.
BUDGET_VARIABLE = "DSV4_WEIGHTLESS_KV_BYTES"
# As in the published checkpoints, for a shape that does not say.
DSPARK_STAGES, _DSPARK_BLOCK = 3, 5


def write_model(folder: Path, shape: ModelShape) -> None:
    """A model folder with `shape`'s cache and everything else as small as SGLang allows."""
    config = cache_config(shape) | _dspark_config(shape) | {"hidden_size": 256}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def _dspark_config(shape: ModelShape) -> dict[str, object]:
    """It bundles a draft, which only `--speculative-algorithm DSPARK` loads."""
    num_layers, num_stages = len(shape.ratios), shape.dspark_stages or DSPARK_STAGES
    return {
        "dspark_block_size": shape.dspark_block or _DSPARK_BLOCK,
        "dspark_target_layer_ids": [max(num_layers + at, 0) for at in range(-num_stages, 0)],
        "dspark_markov_rank": 8,
        "dspark_noise_token_id": FIRST_TOKEN - 1,
    }


class Weightless(NamedTuple):
    """Serves what `write_model` has put in the run's `model` folder."""

    device: str = "cpu"

    def flags(self, folder: Path) -> list[str]:
        flags = ["--model-path", str(folder / "model"), "--load-format", "dummy"]
        flags += ["--device", self.device, "--max-total-tokens", "16384", *SMALL_SERVER]
        if self.device == "cuda":  # several servers share the card, and the model is plain Python
            flags += ["--mem-fraction-static", "0.5", "--disable-decode-cuda-graph"]
            flags += WITHOUT_FLASHINFER
        return flags

    def variables(self, backend: str | None) -> dict[str, str]:
        return environment(self.device, backend)


def environment(device: str, backend: str | None = None) -> dict[str, str]:
    variables = loopback_environment(Path(__file__).with_name("site"), device, backend)
    return variables | {"SGLANG_EXTERNAL_MODEL_PACKAGE": f"{__package__}.models"}
