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
_V4 = re.compile(r"(?<![a-z])(?:deepseek[-_]?|ds)?v4(?![._]?\d)(?:.*?(flash|pro))?", re.I)
_SAYS_NOTHING = re.compile(r"/(?:models?|weights)/?|.*\$.*")  # a mount point, or a variable


class Model(NamedTuple):
    shape: ModelShape
    path: str  # for --model-path


def find_model(name: str) -> Model:
    """A config.json or its folder, a preset, or a Hugging Face name."""
    name, path = name.strip(), Path(os.path.expanduser(name.strip()))
    is_local = bool(name) and os.path.exists(path) and name.lower() not in PRESETS
    if not is_local and (official := _OFFICIAL.fullmatch(name)):
        size = official[1].lower()
        return Model(PRESETS[size], f"deepseek-ai/DeepSeek-V4-{size.title()}")
    hub = _HUB_NAME.fullmatch(name)
    if is_local or not hub or name.endswith(".json"):
        return Model(
            load_model(name), os.path.abspath(path if os.path.isdir(path) else path.parent)
        )
    return Model(load_model(_download_config(hub[1])), hub[1])


def named_shape(names: list[str]) -> ModelShape | None:
    """The model that a launch names, without the network. None if the names do not say which."""
    telling = [name for name in names if not _SAYS_NOTHING.fullmatch(name)]
    for name in telling:
        if os.path.isfile(os.path.join(os.path.expanduser(name), "config.json")):
            return load_model(name)
        if name.lower() in PRESETS or (name.endswith(".json") and os.path.isfile(name)):
            return load_model(name)
    matches = [match for name in telling if (match := _V4.search(name))]
    if telling and not matches:
        raise ConfigError(
            f"the model {telling[0][:80]!r} is not DeepSeek-V4 by its name. If it is V4 or V4.1, "
            "pass --model with its config.json."
        )
    return next((PRESETS[match[1].lower()] for match in matches if match[1]), None)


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
