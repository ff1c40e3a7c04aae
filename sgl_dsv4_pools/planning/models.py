"""From what people call a model to the shape of its cache."""

import logging
import os
import re
from pathlib import Path
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.model import PRESETS, ModelShape, load_model

_OFFICIAL = re.compile(
    r"(?:(?:hf:)?(?:deepseek-ai/)?(?:deepseek[-_]?|ds)?v4[-_])?(flash|pro)", re.I
)
_HUB_NAME = re.compile(r"(?:hf:)?(\w[\w.-]*/\w[\w.-]*)")
_V4 = re.compile(r"(?:deepseek|(?<![a-z])ds)[-_]?v4(?![._]?\d)|(?<![a-z])v4[-_](?:flash|pro)", re.I)
_SIZE = re.compile(r"(?:(?<![a-z])|(?<=v4))(flash|pro)(?![a-z])", re.I)
_ANOTHER = re.compile(r"(deepseek|ds)[-_]?(r1|v[23]|v4[._]?\d)|qwen|llama|glm|kimi|gpt-oss", re.I)
_SAYS_NOTHING = re.compile(r"/(?:models?|weights)/?|.*\$.*")  # a mount point, or a variable


class Model(NamedTuple):
    shape: ModelShape
    path: str  # for --model-path


def find_model(name: str) -> Model:
    """A config.json or its folder, a preset, or a Hugging Face name."""
    name, path = name.strip(), Path(os.path.expanduser(name.strip()))
    is_local = bool(name) and os.path.exists(path) and name.lower() not in PRESETS
    if not is_local and (official := _OFFICIAL.fullmatch(name)):
        return _official(official[1].lower())
    hub = _HUB_NAME.fullmatch(name)
    if hub and not is_local and not name.endswith(".json"):
        return Model(load_model(_download_config(hub[1])), hub[1])
    shape = load_model(name)
    if os.path.isdir(path) or path.name == "config.json":
        return Model(shape, os.path.abspath(path if os.path.isdir(path) else path.parent))
    known = (_official(size).path for size in PRESETS if PRESETS[size] == shape)
    return Model(shape, next(known, "MODEL_FOLDER"))  # a loose file says nothing of the weights


def named_shape(paths: list[str], served_name: str | None) -> ModelShape | None:
    """The model that a launch names, without the network. None if the names do not say which."""
    paths = [path for path in paths if path and not _SAYS_NOTHING.fullmatch(path)]
    for path in paths:
        has_config = os.path.isfile(os.path.join(os.path.expanduser(path), "config.json"))
        if (
            has_config
            or path.lower() in PRESETS
            or (path.endswith(".json") and os.path.isfile(path))
        ):
            return load_model(path)
    names, is_v4 = [*paths, *filter(None, [served_name])], False
    for name in names:
        parts = name.split("/")[::-1]
        at = next((n for n, p in enumerate(parts) if _V4.search(p) or _ANOTHER.search(p)), None)
        if at is not None and _V4.search(parts[at]):
            is_v4 = True
            if size := _SIZE.search("/".join(parts[: at + 1])):
                return PRESETS[size[1].lower()]
        elif at is not None:
            break
    if names and not is_v4:
        raise ConfigError(
            f"the model {names[0][:80]!r} is not DeepSeek-V4 by its name. If it is V4 or V4.1, "
            "pass --model with its config.json."
        )
    return None


def _official(size: str) -> Model:
    return Model(PRESETS[size], f"deepseek-ai/DeepSeek-V4-{size.title()}")


def _download_config(name: str) -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        cached = try_to_load_from_cache(name, "config.json")
        return cached if isinstance(cached, str) else hf_hub_download(name, "config.json")
    except Exception as error:  # the hub's errors and its HTTP client's differ by release
        raise ConfigError(
            f"{name!r} is no file here, and Hugging Face did not give its config.json "
            f"({type(error).__name__}). Give a config.json, its folder, flash or pro."
        ) from None
