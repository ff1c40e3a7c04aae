"""A command in the words that its launcher and its SGLang release take."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace

from sgl_dsv4_pools.config.flags import OPTIONS
from sgl_dsv4_pools.config.sglang_settings import SETTINGS, SWITCH
from sgl_dsv4_pools.geometry.files import TRUE_WORDS
from sgl_dsv4_pools.launchfiles.command import DYNAMO, Command, Word, typed_flags
from sgl_dsv4_pools.launchfiles.launch import Launch, Typed, setting_for
from sgl_dsv4_pools.launchfiles.parsers import sglang_variables

ENGRAM_CONFIG, ENGRAM_ON_HOST = "--engram-config", "SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE"
PLUGIN_VARIABLES = {option.flag: option.variable for option in OPTIONS.values()}


def typed_settings(settings: Mapping[str, str], place: str = "") -> Iterator[Typed]:
    """Each value is written as SGLang's parser takes it, so 80% becomes 0.8."""
    for name, text in settings.items():
        if not name.startswith("--"):
            yield Typed(name, text, place)
            continue
        value = Launch([Typed(name, text, "")], "")[name] if _is_sglangs(name) else text
        if name in SETTINGS and SETTINGS[name].kind == SWITCH:
            yield Typed(name, None, place, (name,))
        else:
            yield Typed(name, str(value), place, (name, str(value)))


def _is_sglangs(flag: str) -> bool:
    return flag in SETTINGS and flag not in PLUGIN_VARIABLES


def for_launcher(command: Command) -> Command:
    """Dynamo refuses the plugin's flags, so under it they become variables."""
    if command.launcher != DYNAMO:
        return command
    moved = {
        PLUGIN_VARIABLES[key]: item
        for item in command.typed
        if (key := setting_for(item.name) or "") in PLUGIN_VARIABLES
    }
    variables = (Typed(name, item.text or "1", item.place) for name, item in moved.items())
    kept = (
        item
        for item in command.typed
        if item.name not in moved and setting_for(item.name) not in PLUGIN_VARIABLES
    )
    return replace(command, typed=(*variables, *kept))


def without_removed_variables(command: Command, release: str) -> Command:
    """Each gives way to its successor. One stays if the successor's value is not known."""
    removed = sglang_variables(release).removed

    def successors(item: Typed) -> Iterator[Typed]:
        names = removed.get(item.name)
        if item.name == ENGRAM_ON_HOST and names and not has_engram_config:
            if (item.text or "").lower() in TRUE_WORDS:
                words = ENGRAM_CONFIG, json.dumps({"placement": "cpu"})
                yield from typed_flags(Word(word, item.place) for word in words)
        elif names is None or len(names) > 1 or (names and names[0].startswith("--")):
            yield item
        elif names and names[0] not in present:
            yield item._replace(name=names[0])

    present = {item.name for item in command.typed}
    has_engram_config = ENGRAM_CONFIG in present
    return replace(command, typed=tuple(new for old in command.typed for new in successors(old)))
