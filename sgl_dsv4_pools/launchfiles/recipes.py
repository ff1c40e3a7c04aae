"""srt-slurm recipes, in both of its layouts and with their variants, as the servers they launch."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import (
    DYNAMO,
    SGLANG,
    Command,
    Reading,
    Software,
    Word,
    typed_flags,
)
from sgl_dsv4_pools.launchfiles.config_files import setting_text, value_words
from sgl_dsv4_pools.launchfiles.documents import Node, merged
from sgl_dsv4_pools.launchfiles.launch import Typed
from sgl_dsv4_pools.launchfiles.shell.state import split_words

MAX_VARIANTS = 1000
_RECIPE_KEYS = {"base", "backend", "roles", "resources", "benchmark", "engine"}


def is_recipe(document: Node) -> bool:
    """As against a `--config` file, whose keys are flags."""
    sections = (node.value for key, node in document.items().items() if key in _RECIPE_KEYS)
    return any(isinstance(section, dict) for section in sections)


def read_recipe(document: Node, reading: Reading) -> list[Command]:
    variants = list(islice(_variants(document), MAX_VARIANTS + 1))
    if len(variants) > MAX_VARIANTS:
        raise ConfigError(f"{document.place}: over the limit of {MAX_VARIANTS:,} variants")
    supplied = reading.supplied_variables()
    for name, recipe in variants:
        reading.frontends.extend(replace(each, variant=name) for each in _frontends(recipe))
    return [
        replace(c, typed=(*supplied, *c.typed), variant=name, group=f"{document.place} {name}")
        for name, recipe in variants
        for c in _servers(name, recipe)
    ]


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
            yield key, merged(sections["base"], override)
            continue
        lengths = set(_list_lengths(override)) - {1}
        if len(lengths) > 1 or 0 in lengths:
            raise ConfigError(
                f"{override.place}: the lists of {key} have lengths {sorted(lengths)}. "
                "Give each the same number of items, or one."
            )
        for at in range(max(lengths, default=1)):
            yield f"{key}[{at}]", merged(sections["base"], _sliced(override, at))


def _list_lengths(node: Node) -> Iterator[int]:
    if isinstance(node.value, list):
        yield len(node.value)
    elif isinstance(node.value, dict):
        yield from (length for child in node.value.values() for length in _list_lengths(child))


def _sliced(node: Node, at: int) -> Node:
    if isinstance(node.value, dict):
        return Node({key: _sliced(child, at) for key, child in node.value.items()}, node.place)
    return node.value[at % len(node.value)] if isinstance(node.value, list) else node


def _servers(variant: str, recipe: Node) -> list[Command]:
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
    model, frontend = recipe.get("model"), recipe.get("frontend")
    model = model if isinstance(model.value, str) else model.get("path")
    frontend = frontend if isinstance(frontend.value, str) else frontend.get("type")
    return [
        replace(
            server,
            launcher=DYNAMO if frontend.value in (None, DYNAMO) else SGLANG,
            software=_software(recipe),
            model=model.word if isinstance(model.value, str) else None,
            gpu=setting_text(recipe.get("resources", "gpu_type")).lower(),
        )
        for server in (prefill, decode, alone)
        if server
    ]


def _frontends(recipe: Node) -> Iterator[Command]:
    frontend = recipe.get("frontend")
    if isinstance(frontend.value, dict) and frontend.get("type").value in (None, DYNAMO):
        typed = (*_variables(frontend.get("env")), *_flags(frontend.get("args")))
        yield Command(typed, frontend.place, DYNAMO, _software(recipe))


def _software(recipe: Node) -> Software:
    def first(*nodes: Node) -> Word | None:
        return next((node.word for node in nodes if isinstance(node.value, str)), None)

    model, dynamo = recipe.get("model"), recipe.get("dynamo")
    image = first(model.get("container")) if isinstance(model.value, dict) else None
    if not isinstance(dynamo.value, dict) or dynamo.get("install").data is False:
        return Software(image)
    return Software(image, dynamo=first(dynamo.get("version"), dynamo.get("wheel")))


def _server(recipe: Node, role: str) -> Command | None:
    backend, block = recipe.get("backend"), recipe.get("roles", role.replace("aggregated", "agg"))
    if block.value is None:
        flags = backend.get("sglang_config", role)
        variables, extra = backend.get(f"{role}_environment"), backend.get(f"{role}_extra_args")
        if flags.value is None:
            return None
    else:
        flags, variables, extra = block.get("args"), block.get("env"), block.get("extra_args")
    line = Word(" ".join(map(setting_text, extra.one_or_more())), extra.place)
    typed = (
        *_variables(variables),
        *_variables(recipe.get("environment")),  # srt-slurm lets these win
        *_flags(flags),
        *typed_flags(split_words(line)),
    )
    role = role.replace("aggregated", "null")
    return Command(typed, flags.place, stated_role=role, is_whole=False)


def _variables(mapping: Node) -> Iterator[Typed]:
    for name, node in sorted(mapping.items().items()):
        if node.value is not None:
            yield Typed(name, setting_text(node), node.place)


def _flags(mapping: Node) -> Iterator[Typed]:
    """Sorted, as srt-slurm passes them, so that the order of the keys changes nothing."""
    for key, node in sorted(mapping.items().items()):
        name = f"--{key.lstrip('-')}"
        flag = name.replace("_", "-")
        switch = (flag,) if node.tag == "bool" and node.data else ()
        words = switch if node.tag == "bool" else (flag, *value_words(node))
        if node.value is not None:
            yield Typed(name, setting_text(node), node.place, words)
