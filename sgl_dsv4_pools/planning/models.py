"""From what people call a model to the shape of its cache."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import read_json
from sgl_dsv4_pools.geometry.model import (
    CONFIG_LIMIT_MIB,
    PRESETS,
    V41_FLASH,
    ModelShape,
    load_model,
)
from sgl_dsv4_pools.launchfiles.launch import Launch

_OFFICIAL = re.compile(
    r"(?:(?:hf:)?(?:deepseek-ai/)?(?:deepseek[-_]?|ds)?v4([._]?1)?[-_])?(flash|pro)", re.I
)
_PUBLISHED = {
    PRESETS["flash"]: "deepseek-ai/DeepSeek-V4-Flash",
    PRESETS["pro"]: "deepseek-ai/DeepSeek-V4-Pro",
    V41_FLASH: "deepseek-ai/DeepSeek-V4.1-Flash",
}
_ANY_V41 = replace(V41_FLASH, output_groups=0, dspark_block=0)
_V41 = re.compile(
    r"(?:deepseek|(?<![a-z])ds)[-_]?v4[._-]?1(?![\da-z])|(?<![a-z])v4[._]?1[-_](?:flash|pro)", re.I
)
_HUB_NAME = re.compile(r"(?:hf:)?(\w[\w.-]*/\w[\w.-]*)")
_V4 = re.compile(r"(?:deepseek|(?<![a-z])ds)[-_]?v4(?![._]?\d)|(?<![a-z])v4[-_](?:flash|pro)", re.I)
_SIZE = re.compile(r"(?:(?<![a-z])|(?<=v4))(flash|pro)(?![a-z])", re.I)
_ANOTHER = re.compile(r"(deepseek|ds)[-_]?(r1|v[23]|v4[._]?\d)|qwen|llama|glm|kimi|gpt-oss", re.I)
_SAYS_NOTHING = re.compile(r"/(?:models?|weights)/?|.*[$<].*")  # a mount point, or a variable

# V4's published DSpark checkpoints, for where only a name is known.
_DSPARK_STAGES = 3


class Model(NamedTuple):
    shape: ModelShape
    path: str  # for --model-path
    config: Path | None = None


def find_model(name: str) -> Model:
    """A config.json or its folder, a preset, or a Hugging Face name."""
    name, path = name.strip(), Path(os.path.expanduser(name.strip()))
    is_local = bool(name) and os.path.exists(path) and name.lower() not in PRESETS
    if not is_local and (official := _OFFICIAL.fullmatch(name)):
        shape = PRESETS[official[2].lower()]
        if not official[1] or shape == PRESETS["flash"]:
            return model_at(None, V41_FLASH if official[1] else shape)
    hub = _HUB_NAME.fullmatch(name)
    if hub and not is_local and not name.endswith(".json"):
        config = Path(_download_config(hub[1]))
        return Model(load_model(config), hub[1], config)
    shape = load_model(name)
    if os.path.isdir(path) or path.name == "config.json":
        return model_at(os.path.abspath(path if os.path.isdir(path) else path.parent), shape)
    return model_at(None, shape)._replace(config=path)  # a loose file has no weights beside it


def model_at(path: str | None, shape: ModelShape) -> Model:
    config = Path(os.path.expanduser(path), "config.json") if path else None
    has_config = config is not None and os.path.isfile(config)
    return Model(
        shape, path or _PUBLISHED.get(shape, "MODEL_FOLDER"), config if has_config else None
    )


def with_draft(shape: ModelShape, launch: Launch) -> ModelShape:
    """DSpark builds a stage for each of its target layers, however many MTP layers there are."""
    if launch.speculation != "DSPARK":
        return shape
    path = launch.lookup("--speculative-draft-model-path")
    draft = Path(os.path.expanduser(path), "config.json") if path else None
    stages = shape.dspark_stages
    if draft and os.path.isfile(draft):
        config = read_json(draft, CONFIG_LIMIT_MIB)
        layers = config.get("dspark_target_layer_ids") if isinstance(config, dict) else None
        stages = len(layers) if isinstance(layers, list) else stages
    if not stages and any(shape is preset for preset in PRESETS.values()):
        stages = _DSPARK_STAGES
    return replace(shape, draft_layers=stages or shape.draft_layers)


def is_another_model(path: str) -> bool:
    has_config = os.path.isfile(os.path.join(path, "config.json"))
    return bool(_ANOTHER.search(path)) and not (has_config or _V4.search(path) or _V41.search(path))


def named_shape(paths: list[str], served_name: str | None) -> ModelShape | None:
    """The model that a launch names, without the network. None if the names do not say which."""
    for path in filter(None, paths):
        has_config = os.path.isfile(os.path.join(os.path.expanduser(path), "config.json"))
        if (
            has_config
            or path.lower() in PRESETS
            or (path.endswith(".json") and os.path.isfile(path))
        ):
            return load_model(path)
    names, is_v4 = list(filter(None, (*paths, served_name))), False
    for name in names:
        parts = name.split("/")[::-1]
        patterns = (_V41, _V4, _ANOTHER)
        at, found = next(
            ((n, p) for n, s in enumerate(parts) for p in patterns if p.search(s)), (0, None)
        )
        size = _SIZE.search("/".join(parts[: at + 1]))
        if found is _V41:
            return V41_FLASH if size and size[1].lower() == "flash" else _ANY_V41
        if found is _V4 and size:
            return PRESETS[size[1].lower()]
        is_v4 |= found is _V4
        if found is _ANOTHER:
            break
    names = [name for name in names if not _SAYS_NOTHING.fullmatch(name)]
    if names and not is_v4:
        raise ConfigError(
            f"the model {names[0][:80]!r} is not DeepSeek-V4 by its name. If it is V4 or V4.1, "
            "pass --model with its config.json."
        )
    return None


def _download_config(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        cached = try_to_load_from_cache(name, "config.json")
        return cached if isinstance(cached, str) else hf_hub_download(name, "config.json")
    except Exception as error:  # the hub's errors and its HTTP client's differ by release
        raise ConfigError(
            f"{name!r} is no file here, and Hugging Face did not give its config.json "
            f"({type(error).__name__}). Give a config.json, its folder, flash, pro or v41-flash."
        ) from None
