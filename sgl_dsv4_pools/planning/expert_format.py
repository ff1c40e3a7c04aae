"""The format of a checkpoint's routed experts, which sets most of its size."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import parse_json, read_json

BYTES_A_WEIGHT = {"fp4": 17 / 32, "fp8": 1, "bf16": 2}  # fp4 has a scale for each 32 values
_INDEX_LIMIT_MIB = 64  # also of a shard's header
_LENGTH_BYTES = 8  # before a safetensors header
_EXPERT = re.compile(r"\.experts\.\d+\.\w+\.weight$")
_BY_DTYPE = {"U8": "fp4", "I8": "fp4", "F4": "fp4", "F8_E4M3": "fp8", "BF16": "bf16", "F16": "bf16"}
_BY_WORD = {
    "fp4": "fp4",
    "mxfp4": "fp4",
    "nvfp4": "fp4",
    "fp8": "fp8",
    "base": "fp8",
    "bf16": "bf16",
}


def expert_format(names: Sequence[str], config: Mapping[str, Any], folder: Path | None) -> str:
    """From the checkpoint's own tensors, or else its config, or else the first name that says."""
    quantization = config.get("quantization_config")
    method = quantization.get("routed_experts_quant_method") if type(quantization) is dict else None
    answers = (
        _stored_format(folder) if folder else None,
        *(_BY_WORD.get(str(stated).lower()) for stated in (method, config.get("expert_dtype"))),
        *map(_named_format, names),
    )
    return next(filter(None, answers), "fp4")


def _named_format(name: str) -> str | None:
    """Folders above the model's own, such as /mnt/base, say nothing."""
    parts = [part for part in name.lower().split("/") if part]
    start = max((at for at, part in enumerate(parts) if "v4" in part), default=len(parts) - 1)
    words = set(re.split(r"[^a-z\d]+", "/".join(parts[start:])))
    return next((found for word, found in _BY_WORD.items() if word in words), None)


def _stored_format(folder: Path) -> str | None:
    index = folder / "model.safetensors.index.json"
    try:
        if index.is_file():
            shard_of = read_json(index, _INDEX_LIMIT_MIB)["weight_map"]
            shards = (folder / shard for name, shard in shard_of.items() if _EXPERT.search(name))
        else:
            shards = (shard for shard in sorted(folder.glob("*.safetensors")))
        shard = next(shards, None)
        if shard is None or not shard.is_file():
            return None
        with shard.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            if length > _INDEX_LIMIT_MIB << 20:  # as in a Git LFS pointer
                return None
            header = parse_json(file.read(length), f"the header of {shard}")
        dtypes = (tensor["dtype"] for name, tensor in header.items() if _EXPERT.search(name))
        return _BY_DTYPE.get(next(dtypes, ""))
    except (OSError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"cannot read the experts' format in {folder} ({type(error).__name__}). "
            "Give the cache's memory with --gpu-kv-gb."
        ) from None
