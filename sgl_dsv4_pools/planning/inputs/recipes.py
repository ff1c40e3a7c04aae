"""srt-slurm recipes, in both of its layouts and with their variants, as the servers they launch."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.planning.inputs.commands import (
    split_words,
    typed_flags,
    typed_variables,
    typed_words,
)
from sgl_dsv4_pools.planning.inputs.documents import Node
from sgl_dsv4_pools.planning.launch import HOPPER, SM100, SM120, Launch

MAX_VARIANTS = 1000
_RECIPE_KEYS = {"base", "backend", "roles", "resources", "benchmark", "engine"}
_GPUS = {HOPPER: r"g?h\d{2,3}", SM100: r"g?b[123]00", SM120: r"rtx.?(pro|5\d{3})"}


class Deployment(NamedTuple):
    """A prefill and a decode server, or one server."""

    servers: list[Launch]
    variant: str = ""
    model: Node = Node(None, "")
    gpu: str | None = None


def is_recipe(document: Node) -> bool:
    """As against a `--config` file, whose keys are flags."""
    sections = (node.value for key, node in document.items().items() if key in _RECIPE_KEYS)
    return any(isinstance(section, dict) for section in sections)


def read_recipe(document: Node) -> list[Deployment]:
    variants = list(islice(_variants(document), MAX_VARIANTS + 1))
    if len(variants) > MAX_VARIANTS:
        raise ConfigError(f"{document.place}: over the limit of {MAX_VARIANTS:,} variants")
    return [deployment for name, recipe in variants for deployment in _deployments(name, recipe)]


def _variants(document: Node) -> Iterator[tuple[str, Node]]:
    sections = document.items()
    overrides = sorted(key for key in sections if key.startswith(("override_", "zip_override_")))
    if not overrides:
        yield "", sections.get("base", document)
    elif "base" not in sections:
        raise ConfigError(f"{sections[overrides[0]].place}: {overrides[0]} needs a `base` section")
    for key in overrides:  # srt-slurm does not run the base of these, which may be incomplete
        override = sections[key] if sections[key].items() else Node({}, sections[key].place)
        if key.startswith("override_"):
            yield key, _merged(sections["base"], override)
            continue
        lengths = set(_list_lengths(override)) - {1}
        if len(lengths) > 1 or 0 in lengths:
            raise ConfigError(
                f"{override.place}: the lists of {key} have lengths {sorted(lengths)}. "
                "Give each the same number of items, or one."
            )
        for at in range(max(lengths, default=1)):
            yield f"{key}[{at}]", _merged(sections["base"], _sliced(override, at))


def _merged(base: Node | None, override: Node) -> Node:
    """A null stays as one, which every reader takes for an absent key."""
    if base is None or not (isinstance(base.value, dict) and isinstance(override.value, dict)):
        return override
    changed = {key: _merged(base.value.get(key), node) for key, node in override.value.items()}
    return Node(base.value | changed, base.place)


def _list_lengths(node: Node) -> Iterator[int]:
    if isinstance(node.value, list):
        yield len(node.value)
    elif isinstance(node.value, dict):
        yield from (length for child in node.value.values() for length in _list_lengths(child))


def _sliced(node: Node, at: int) -> Node:
    if isinstance(node.value, dict):
        return Node({key: _sliced(child, at) for key, child in node.value.items()}, node.place)
    return node.value[at % len(node.value)] if isinstance(node.value, list) else node


def _deployments(variant: str, recipe: Node) -> list[Deployment]:
    engine = recipe.get("engine")
    kind = engine if isinstance(engine.value, str) else engine.get("type")
    kind = kind if kind.value else recipe.get("backend", "type")
    if kind.value not in (None, "sglang"):
        raise ConfigError(f"{kind.place}: this recipe is for {str(kind.value)[:40]}, not SGLang")
    prefill, decode, alone = (_server(recipe, role) for role in ("prefill", "decode", "aggregated"))
    if (prefill is None) != (decode is None) or not (prefill or alone):
        missing = "decode" if prefill else "prefill" if decode else "prefill, decode or aggregated"
        raise ConfigError(
            f"{recipe.get('backend', 'sglang_config').place}: {variant or 'the recipe'} has no "
            f"{missing} flags. They go under backend.sglang_config, or under roles.<role>.args."
        )
    model, card = recipe.get("model"), str(recipe.get("resources", "gpu_type").value).lower()
    model = model if isinstance(model.value, str) else model.get("path")
    gpu = next((gpu for gpu, pattern in _GPUS.items() if re.match(pattern, card)), None)
    groups = ([prefill, decode] if prefill and decode else [], [alone] if alone else [])
    return [Deployment(servers, variant, model, gpu) for servers in groups if servers]


def _server(recipe: Node, role: str) -> Launch | None:
    backend, block = recipe.get("backend"), recipe.get("roles", role.replace("aggregated", "agg"))
    if block.value is None:
        flags = backend.get("sglang_config", role)
        variables, extra = backend.get(f"{role}_environment"), backend.get(f"{role}_extra_args")
        if flags.value is None:
            return None
    else:
        flags, variables, extra = block.get("args"), block.get("env"), block.get("extra_args")
    words = extra.value if isinstance(extra.value, list) else [extra] * bool(extra.value)
    typed = [
        *typed_variables(variables),
        *typed_variables(recipe.get("environment")),  # srt-slurm lets these win
        *typed_flags(flags),
        *typed_words(split_words(" ".join(str(w.value) for w in words), extra.place), extra.place),
    ]
    return Launch(typed, flags.place, role.replace("aggregated", "null"))
