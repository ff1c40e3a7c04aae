"""The servers of a script, a container's command or pasted text, on every way through it."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import (
    CHAT_PROCESSOR,
    Command,
    Reading,
    Word,
    typed_variables,
)
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import setting_for
from sgl_dsv4_pools.launchfiles.mounts import Mounts
from sgl_dsv4_pools.launchfiles.shell.launches import Launches
from sgl_dsv4_pools.launchfiles.shell.programs import FRONTEND
from sgl_dsv4_pools.launchfiles.shell.state import Run, Scope
from sgl_dsv4_pools.launchfiles.shell.statements import MAX_STEPS, Shell
from sgl_dsv4_pools.launchfiles.unknown import how_to_supply, shown, sources

PASTED_LIMIT_KIB = 64
MAX_RUNS = 64
# `$ `, or `user@host:~$ ` and its like, perhaps after a virtual environment's name
_PROMPT = re.compile(r"(?m)^[ \t]*(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\n$#]*[$#]|\$) +")


def read_script(script: Word, mounts: Mounts) -> list[Command]:
    return _explore(script, Scope.of_host(mounts), Shell.run_script)


def read_container(words: list[Word], variables: dict[str, Word], mounts: Mounts) -> list[Command]:
    """`words` are run without a shell. Flags alone go to the image's entry point."""
    if not words or words[0].text.startswith("--"):
        named = {word.text.partition("=")[0]: word for word in words} | variables
        keys = {setting_for(word.text.partition("=")[0]) for word in words}
        if keys & {"--model-path", "--disaggregation-mode"}:
            words = [Word("sglang.launch_server", words[0].place), *words]
        elif chosen := [named[name] for name in CHAT_PROCESSOR if name in named]:
            words = [Word(FRONTEND, chosen[0].place), *words]
        else:
            return []
    elif words[0].text == "-c":
        words = [Word("sh", words[0].place), *words]
    scope = Scope.of(mounts, variables)
    return _explore(Word("", words[0].place), scope, lambda shell: shell.run_words(words, {}))


def read_pasted(text: str, option: str, role: str | None, reading: Reading) -> list[Command]:
    if len(text) > PASTED_LIMIT_KIB << 10:
        raise ConfigError(f"{option} is over the limit of {PASTED_LIMIT_KIB} KiB")
    text = without_prompts(text.lstrip("\ufeff").replace("\xa0", " ").replace("\r\n", "\n"))
    text = re.sub(r"(?m)^\s*\|.*", "", re.sub(r"(?m)\\[ \t]+$", "\\\\", text)).rstrip("\\ \n")
    if re.fullmatch(r"\s*[^-\s]\S*\.ya?ml\s*", text):
        text = f"--config {text.strip()}"
    scope = Scope.of_host(Mounts.of_host(reading))
    commands = _explore(Word(text, option), scope, Shell.run_script, is_pasted=True)
    if not commands:
        pairs = re.findall(r"(?<!\S)([A-Z_][A-Z0-9_]*)=['\"]?([^\s;'\"]*)", text)
        if not pairs:
            raise ConfigError(
                f"{option} holds no flag. Paste the server's command line, in quotes."
            )
        typed = typed_variables({name: Word(value, option) for name, value in pairs})
        commands = [Command(tuple(typed), option, is_whole=False)]
    in_role = [command for command in commands if command.role == role]
    return [replace(command, stated_role=role) for command in in_role or commands]


def without_prompts(text: str) -> str:
    """After a prompt, continued lines have one too."""
    return re.sub(r"(?m)^> ", "", _PROMPT.sub("", text)) if _PROMPT.search(text) else text


def _explore(
    script: Word, scope: Scope, start: Callable[[Shell], object], is_pasted: bool = False
) -> list[Command]:
    """Each run takes one more of the conditions that an earlier one met to hold."""
    waiting, tried = deque([frozenset[str]()]), {frozenset[str]()}
    commands: dict[object, Command] = {}
    remarks: dict[Finding, None] = {}
    asked: dict[str, str] = {}
    runs = steps = 0
    while waiting and runs < MAX_RUNS and steps < MAX_STEPS:
        run = Run(waiting.popleft())
        launches, own = Launches(run, is_pasted), scope.copy()
        own.mounts = replace(own.mounts, texts=dict(own.mounts.texts))
        try:
            start(Shell(own, run, launches, script))
        except RecursionError:
            raise ConfigError(f"{script.place}: the script nests too deeply") from None
        for command in launches.commands():
            commands.setdefault((command.typed, command.place, command.software), command)
        remarks |= dict.fromkeys(run.remarks)
        asked, runs, steps = run.asked | asked, runs + 1, steps + run.steps
        for assumed in (run.assumed.intersection(run.asked) | {new} for new in run.asked):
            if assumed not in tried:
                tried.add(assumed)
                waiting.append(assumed)
    if commands:
        remarks |= dict.fromkeys(_branch_remarks(asked, bool(waiting), script.place))
    scope.mounts.reading.remarks.extend(remarks)
    return list(commands.values())


def _branch_remarks(asked: dict[str, str], is_cut_short: bool, place: str) -> list[Finding]:
    by_source: dict[str, Finding] = {}
    for condition, where in asked.items():
        named = " and ".join(sources(condition)) or f"`{shown(condition)}`"
        fix = how_to_supply(condition) if "--env" in how_to_supply(condition) else ""
        message = f"{named} could not be resolved, so each way on from here was checked. {fix}"
        by_source.setdefault(named, Finding("note", where, message.strip()))
    if not is_cut_short:
        return list(by_source.values())
    message = (
        "the script has more ways through it than were checked. Supply its variables with --env."
    )
    return [*by_source.values(), Finding("warning", place, message)]
