"""The flags and variables to add to a file's command or to remove, each with its reason."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sgl_dsv4_pools.config.features import DECODE_RADIX
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.launch import Launch, Typed, setting_for
from sgl_dsv4_pools.planning.plan_options import HICACHE
from sgl_dsv4_pools.planning.plan_settings import ENABLE, launch_of
from sgl_dsv4_pools.planning.respelling import (
    PLUGIN_VARIABLES,
    for_launcher,
    typed_settings,
    without_removed_variables,
)
from sgl_dsv4_pools.planning.rules.fixes import fixed
from sgl_dsv4_pools.planning.rules.parser import DEPRECATED, refusals
from sgl_dsv4_pools.planning.server_plan import ServerPlan, plan_server

_REASONS = {
    ENABLE: "turns the plugin on",
    DECODE_RADIX: "decode keeps prefixes, so prefill sends only the rest",
    HICACHE: "keeps prefixes in host memory",
    "--hicache-size": "GB of host memory for each rank",
    "--hicache-ratio": "the host tier's size has changed",
    "--hicache-host-memory-fraction": "the most of a node's memory that the tier may take",
}
_FROM_OPTIONS = "follows from your options"


class Edit(NamedTuple):
    is_added: bool
    item: Typed  # if it takes another's place in the file, it has that one's `place`
    reason: str


def edited(command: Command, plan: ServerPlan) -> tuple[Command, list[Edit]]:
    """The command as `plan` would have it, and the edits that make it so."""
    release, reasons = plan.start.release, dict[Typed, str]()

    def step(before: Command, after: Command, reason: str) -> Command:
        for item in set(before.typed) ^ set(after.typed):
            reasons.setdefault(item, reason)
        return after

    runnable = without_removed_variables(command, release)
    if any(refusal.kind != DEPRECATED for refusal in refusals(command, release)):
        runnable = fixed(runnable, release)
    result = step(command, runnable, f"SGLang {release} needs this, with or without the plugin")
    result = step(result, for_launcher(result), "Dynamo takes it only as a variable")
    for name, text in _changed_settings(command, plan):
        after = _with_setting(result, name, text, release)
        result = step(result, after, _REASONS.get(name, _FROM_OPTIONS))
    removed = [
        Edit(False, item, reasons[item]) for item in command.typed if item not in result.typed
    ]
    added = [Edit(True, item, reasons[item]) for item in result.typed if item not in command.typed]
    return result, removed + added


def _changed_settings(command: Command, plan: ServerPlan) -> Iterator[tuple[str, str | None]]:
    """None for one that goes."""
    if not Launch(for_launcher(command).typed, command.place).plugin.enabled:
        yield ENABLE, "1"
    try:  # so that what a plan only spells out is no change
        stated = plan_server(plan.start, plan.options.facts_only()).settings
    except ConfigError:
        stated = plan.start.settings
    before, after = (
        launch_of(stated, plan.start.others),
        launch_of(plan.settings, plan.start.others),
    )
    for name in stated | plan.settings:
        if before.lookup(name) != after.lookup(name):
            yield name, plan.settings.get(name)
    limit = launch_of(plan.start.settings)["--max-total-tokens"]
    if limit and plan.options.tokens not in (None, limit):
        yield "--max-total-tokens", str(plan.options.tokens)


def _with_setting(command: Command, name: str, text: str | None, release: str) -> Command:
    names = {name, PLUGIN_VARIABLES.get(name)}
    old = [item for item in command.typed if (setting_for(item.name) or item.name) in names]
    new = typed_settings({} if text is None else {name: text}, old[-1].place if old else "")
    spelled = fixed(for_launcher(replace(command, typed=tuple(new))), release).typed
    return replace(command, typed=(*(t for t in command.typed if t not in old), *spelled))
