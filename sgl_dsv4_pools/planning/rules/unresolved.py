"""Words that only the real launch would know, and values to try in their place."""

from collections.abc import Iterator

from sgl_dsv4_pools.config import sglang_settings as kinds
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.config_files import CONFIG
from sgl_dsv4_pools.launchfiles.findings import Finding, Severity
from sgl_dsv4_pools.launchfiles.launch import Typed, setting_for
from sgl_dsv4_pools.launchfiles.unknown import how_to_supply, is_known, sources
from sgl_dsv4_pools.planning.rules.parser import parse

TRIALS = 8
_NAMES = ("--model-path", "--served-model-name")
_TRIAL_VALUES: dict[object, tuple[str, ...]] = {
    kinds.SWITCH: ("1", "0"),
    kinds.COUNT: ("1", "2", "4", "8", "16", "64"),
    kinds.RATIO: ("2",),
    kinds.SHARE: ("0.9",),
    "--speculative-algorithm": ("EAGLE", "DSPARK"),
    "--context-length": ("4096", "1Mi"),
}


def unresolved_findings(command: Command, release: str, is_strict: bool) -> Iterator[Finding]:
    grave: Severity = "error" if is_strict else "warning"
    for item in command.typed:
        key, loose, value = setting_for(item.name), item.name, item.text or ""
        if item.words:
            parsed = parse(item, command, release)
            loose, value = "".join((parsed.name, *parsed.strays)), "".join(parsed.values)
            if parsed.matches == [CONFIG] and item.words[0] != CONFIG:
                message = (
                    f"SGLang reads a file only after the separate word {CONFIG}, so this one's "
                    f"settings are lost. Write {CONFIG} {value}."
                )
                yield Finding("warning", item.place, message)
        if not is_known(loose):
            yield _finding(grave, item, loose, "it may hold any flag")
        if is_known(value) or not (key or item.words) or item.name == CONFIG:
            continue
        if key == "--model-path":
            yield _finding("warning", item, value, "the model may not be the one assumed")
        else:
            severity = grave if key and key not in _NAMES else "note"
            yield _finding(severity, item, value, f"the value of {item.name} is not checked")


def unknown_settings(command: Command) -> list[Typed]:
    return [
        item
        for item in command.typed
        if not is_known(item.text or "") and setting_for(item.name) not in (None, *_NAMES)
    ]


def tried(command: Command, trial: int) -> Iterator[Typed]:
    """With a value for each unknown setting. Trial 0 leaves them all out."""
    unknown = unknown_settings(command)
    for item in command.typed:
        if item not in unknown:
            yield item
        elif trial:
            key = setting_for(item.name) or ""
            kind = kinds.SETTINGS[key].kind
            listed = kind if isinstance(kind, tuple) else ()
            if values := _TRIAL_VALUES.get(key) or _TRIAL_VALUES.get(kind, listed):
                yield item._replace(text=values[(trial - 1) % len(values)])


def _finding(severity: Severity, item: Typed, text: str, effect: str) -> Finding:
    named = " and ".join(sources(text))
    return Finding(
        severity, item.place, f"{named} could not be resolved, so {effect}. {how_to_supply(text)}"
    )
