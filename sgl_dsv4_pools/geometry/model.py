"""The part of a model's `config.json` that shapes its cache."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import read_json, whole_number

CONFIG_LIMIT_MIB = 4
MAX_LAYERS = 1024
RATIOS = (0, 1, 2, 4, 128)
SHARED_RATIOS = (1, 2)  # V4.1: only a source layer stores these; later layers read its records
_MODEL_TYPES = ("deepseek_v4", "deepseek_v41")
_ARCHITECTURES = ("DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM")

ModelSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class ModelShape:
    ratios: tuple[int, ...]  # tokens a compressed record, by layer; 0 is a window-only layer
    kv_source_layers: tuple[int, ...] = ()
    draft_layers: int = 1
    head_dim: int = 512
    index_head_dim: int = 128
    output_groups: int = field(default=0, compare=False)  # attention TP divides these; 0 if unknown
    dspark_block: int = field(default=0, compare=False)  # tokens drafted at once; 0 if unknown
    index_topk: int = field(default=512, compare=False)
    dspark_stages: int = field(default=0, compare=False)  # 0 for as many as `draft_layers`

    def owners(self, ratio: int, layers: range) -> list[int]:
        """The layers among `layers` that store records of `ratio`."""
        candidates = self.kv_source_layers if ratio in SHARED_RATIOS else layers
        return [layer for layer in candidates if layer in layers and self.ratios[layer] == ratio]

    def first_layers(self, count: int) -> ModelShape:
        if not 1 <= count <= len(self.ratios):
            raise ConfigError(f"the model has {len(self.ratios)} layers; ask for 1 to that many")
        sources = tuple(layer for layer in self.kv_source_layers if layer < count)
        return replace(self, ratios=self.ratios[:count], kv_source_layers=sources)


V41_FLASH = ModelShape(
    (0, 0, *(2,) * 18, *(1,) * 20), (2, 8, 14, 20), draft_layers=3, output_groups=8, dspark_block=5
)
PRESETS = {
    "flash": ModelShape((0, 0, *(4, 128) * 20, 4), output_groups=8),
    "pro": ModelShape((128, 128, *(4, 128) * 29, 4), output_groups=16, index_topk=1024),
    "v41-flash": V41_FLASH,
}


def load_model(source: ModelSource) -> ModelShape:
    """The shape of a preset, a `config.json`, its folder, or its parsed contents."""
    if isinstance(source, Mapping):
        return _parse(source)
    if isinstance(source, str) and source.strip().lower() in PRESETS:
        return PRESETS[source.strip().lower()]
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        raise ConfigError(
            f"no model at {str(source)!r}. Give a config.json, its folder, "
            f"or a preset ({', '.join(PRESETS)})."
        )
    path = path / "config.json" if path.is_dir() else path
    config = read_json(path, CONFIG_LIMIT_MIB)
    try:
        return _parse(config)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _parse(config: Any) -> ModelShape:
    if not isinstance(config, Mapping):
        raise ConfigError("a model's config is a JSON object. Give the model's config.json.")
    if isinstance(config.get("text_config"), Mapping):  # V4.1 nests its language model
        config = {**config["text_config"], **config}
    _require_v4(config)

    def stated(key: str, default: object = None) -> object:
        value = config.get(key)
        if value is None and default is None:
            raise ConfigError(f"{key} is missing. Use the config.json that came with the model.")
        return default if value is None else value

    def numbers(key: str, high: int, default: object = None) -> tuple[int, ...]:
        values = stated(key, default)
        if not isinstance(values, list | tuple):
            raise ConfigError(f"{key} must be a list of whole numbers, got {repr(values)[:40]}")
        return tuple(whole_number(value, f"each item of {key}", 0, high) for value in values)

    def number(key: str, low: int, default: object = None) -> int:
        return whole_number(stated(key, default), key, low, MAX_LAYERS)

    num_layers = number("num_hidden_layers", 1)
    shape = ModelShape(
        ratios=numbers("compress_ratios", max(RATIOS))[:num_layers],  # the rest are MTP's
        kv_source_layers=numbers("kv_source_layer_ids", num_layers - 1, ()),
        draft_layers=number("num_nextn_predict_layers", 0, 1),
        head_dim=number("head_dim", 1),
        index_head_dim=number("index_head_dim", 1),
        output_groups=number("o_groups", 0, 0),
        dspark_block=number("dspark_block_size", 0, 0),
        index_topk=whole_number(stated("index_topk", 512), "index_topk", 1, 1 << 16),
        dspark_stages=len(numbers("dspark_target_layer_ids", MAX_LAYERS, ())),
    )
    _require_buildable(shape, num_layers)
    return shape


def _require_v4(config: Mapping[str, Any]) -> None:
    listed = config.get("architectures")
    architecture = listed[0] if isinstance(listed, list) and listed else None
    if architecture not in _ARCHITECTURES and config.get("model_type") not in _MODEL_TYPES:
        found = repr(architecture or config.get("model_type"))[:60]
        raise ConfigError(f"the model is {found}, not DeepSeek-V4. Give a V4 or V4.1 config.json.")


def _require_buildable(shape: ModelShape, num_layers: int) -> None:
    if len(shape.ratios) < num_layers:
        raise ConfigError(
            f"compress_ratios has {len(shape.ratios)} items for {num_layers} layers. "
            "It needs one for each layer."
        )
    if shape.head_dim != 512:
        raise ConfigError(f"head_dim is {shape.head_dim}; SGLang's V4 records hold 512 values")
    for layer, ratio in enumerate(shape.ratios):
        if ratio not in RATIOS:
            raise ConfigError(f"layer {layer} has compress ratio {ratio}; SGLang builds {RATIOS}")
        if ratio in SHARED_RATIOS and not shape.owners(ratio, range(layer + 1)):
            raise ConfigError(
                f"layer {layer} has ratio {ratio} and no source layer at or before it. "
                "List one in kv_source_layer_ids."
            )
