"""What programs can rely on, read from the package as they would meet it."""

import importlib
import inspect
import json
import re
from pathlib import Path

from support.commands import run

RELEASED = json.loads((Path(__file__).parents[1] / "promises/released.json").read_text())


def parameters_of(path):
    """None for what is not called. A default follows its name, and `*` marks a keyword."""
    module, _, name = path.partition(":")
    found = importlib.import_module(module)
    for part in name.split("."):
        annotated = (inspect.get_annotations(base) for base in getattr(found, "__mro__", ()))
        if any(part in names for names in annotated):
            return None
        found = getattr(found, part)
    if not callable(found) or (inspect.isclass(found) and issubclass(found, Exception)):
        return None
    return [
        ("*" if p.kind == p.KEYWORD_ONLY else "") + p.name + _default(p)
        for p in inspect.signature(found).parameters.values()
    ]


def _default(parameter):
    if parameter.default is parameter.empty:
        return ""
    return f"={getattr(parameter.default, '__name__', parameter.default)}"


def options_of(command):
    return sorted(set(re.findall(r"(?<=\s)--[a-z][\w-]+", run(*command.split(), "--help").out)))


def choices_of(command):
    found = re.findall(r"(--[\w-]+) \{([^}]+)\}", run(*command.split(), "--help").out)
    return {option: set(choices.split(",")) for option, choices in found}


def keys_of(value, path=""):
    """Every key's path, with a list standing for its items."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    if not isinstance(value, dict):
        return set()
    return {
        key.replace(" ", "+")
        for name, item in value.items()
        for key in (path + name, *keys_of(item, f"{path}{name}."))
    }


def missing_metrics(text, released=RELEASED["metrics"]):
    """The released series that a `/metrics` page lacks."""
    found = {
        f"{name} {label}"
        for name, labels in re.findall(r"^sglang:dsv4_pools_(\w+)\{(.*)\}", text, re.M)
        for label in re.findall(r"(\w+)=", labels) + labels.split(",")
    }
    return {
        f"{name} {label}"
        for name, labels in released.items()
        for label in ("tp_rank", "pp_rank", "dp_rank", *labels.split())
    } - found
