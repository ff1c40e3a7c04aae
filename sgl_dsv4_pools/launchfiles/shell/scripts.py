"""The servers of a script, a container's command or pasted text, on every way through it."""

import re
from collections import deque
from collections.abc import Callable, Iterator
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
from sgl_dsv4_pools.launchfiles.shell.programs import (
    FRONTEND,
    LAUNCH,
    SCRIPT_SUFFIXES,
    are_server_flags,
    is_other_engine,
)
from sgl_dsv4_pools.launchfiles.shell.state import Run, Scope
from sgl_dsv4_pools.launchfiles.shell.statements import MAX_STEPS, Shell
from sgl_dsv4_pools.launchfiles.unknown import how_to_supply, shown, sources, unknown

PASTED_LIMIT_KIB = 64
MAX_RUNS = 64
_SERVER = re.compile(rf"{LAUNCH.pattern}|--model-path|--disaggregation-mode")
# `$ `, or `user@host:~$ ` and its like, perhaps after a virtual environment's name
_PROMPT = re.compile(r"(?m)^[ \t]*(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[\w.-]+[: ][^\n$#]*[$#]|\$) +")


def read_script(script: Word, mounts: Mounts) -> list[Command]:
    return _explore(script, Scope.of_host(mounts), Shell.run_script)


def read_container(words: list[Word], variables: dict[str, Word], mounts: Mounts) -> list[Command]:
    """`words` are run without a shell. A container that cannot be read does not stop the others."""
    if not (words := _with_entry_point(words, variables, mounts.software.image)):
        return []
    whole = Word(" ".join(word.text for word in words), words[0].place)
    try:
        return _explore(whole, Scope.of(mounts, variables), lambda sh: sh.run_words(words, {}))
    except ConfigError as error:
        if _may_serve(whole, mounts):
            mounts.reading.unread.append(str(error))
        else:
            message = f"this container names no server, and was not read to its end: {error}"
            mounts.reading.remarks.append(Finding("note", whole.place, message))
        return []


def _with_entry_point(
    words: list[Word], variables: dict[str, Word], image: Word | None
) -> list[Word]:
    """Arguments alone go to the image's entry point, which is guessed from them."""
    first = words[0].text if words else ""
    if first == "-c":
        return [Word("sh", words[0].place), *words]
    if first == "serve":
        is_ours = (image and "sglang" in image.text) or any(setting_for(w.text) for w in words)
        return words if (is_ours or are_server_flags(words)) and not is_other_engine(image) else []
    if words and not first.startswith("--"):
        return words
    if are_server_flags(words) and not is_other_engine(image):
        return [Word("sglang.launch_server", words[0].place), *words]
    named = {word.text.partition("=")[0]: word for word in words} | variables
    chosen = next((named[name] for name in CHAT_PROCESSOR if name in named), None)
    return [Word(FRONTEND, chosen.place), *words] if chosen else []


def _may_serve(script: Word, mounts: Mounts) -> bool:
    """By its text, and by that of the scripts that it names."""
    names = re.findall(r"[\w./-]+", script.text)
    files = (
        mounts.read(n) for n in names if n.endswith(SCRIPT_SUFFIXES) or mounts.is_shell_script(n)
    )
    return any(_SERVER.search(each.text) for each in (script, *files) if each)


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
    required: dict[str, str] = {}
    stops: list[Finding | None] = []
    runs = steps = 0
    while waiting and runs < MAX_RUNS and steps < MAX_STEPS:
        run = Run(waiting.popleft(), frozenset(required))
        launches, own = Launches(run, is_pasted), scope.copy()
        own.mounts = replace(own.mounts, texts=dict(own.mounts.texts))
        try:
            start(Shell(own, run, launches, script))
        except (ConfigError, RecursionError) as error:
            is_deep = isinstance(error, RecursionError)
            cause = f"{script.place}: the script nests too deeply" if is_deep else str(error)
            if is_pasted or not (commands or launches.found):
                raise ConfigError(cause) from None
            scope.mounts.reading.unread.append(cause)  # the servers up to there are still checked
        if run.required.keys() - required.keys():
            required, steps = run.required | required, steps + run.steps
            waiting.appendleft(run.assumed)
            continue
        stops.append(run.stop)
        for command in launches.commands():
            commands.setdefault((command.typed, command.place, command.software), command)
        remarks |= dict.fromkeys(run.remarks)
        asked, runs, steps = run.asked | asked, runs + 1, steps + run.steps
        for assumed in (run.assumed.intersection(run.asked) | {new} for new in run.asked):
            if assumed not in tried:
                tried.add(assumed)
                waiting.append(assumed)
    if commands or _SERVER.search(script.text):
        remarks |= dict.fromkeys(_exit_remarks(required, stops))
    if commands:
        remarks |= dict.fromkeys(_branch_remarks(asked, bool(waiting), script.place))
    scope.mounts.reading.remarks.extend(remarks)
    return list(commands.values())


def _exit_remarks(required: dict[str, str], stops: list[Finding | None]) -> Iterator[Finding]:
    for name, place in required.items():
        fix = how_to_supply(unknown(f"${name}"))
        message = f"the script exits here unless ${name} is set, which was assumed. {fix}"
        yield Finding("warning", place, message)
    if all(stops):  # on every way through it
        yield from filter(None, stops[:1])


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
