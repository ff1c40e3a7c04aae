"""What a line of words starts: a server, another shell or neither, and with which variables."""

import posixpath
import re
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from sgl_dsv4_pools.config.releases import TESTED_RELEASES
from sgl_dsv4_pools.launchfiles.command import DYNAMO, SGLANG, Software, Word
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import setting_for
from sgl_dsv4_pools.launchfiles.mounts import Mounts, read_variables
from sgl_dsv4_pools.launchfiles.parsers import sglang_parser
from sgl_dsv4_pools.launchfiles.unknown import is_known, shown, unknown

LAUNCH = re.compile(r"sglang[./]launch_server|dynamo\.sglang|sglang\s+serve")
FRONTEND = "dynamo.frontend"
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
# They may name a server, and never start one.
BYSTANDERS = {
    *(
        "echo",
        "printf",
        "cat",
        "tee",
        "grep",
        "egrep",
        "sed",
        "awk",
        "logger",
        "true",
        "false",
        ":",
    ),
    *("pkill", "pgrep", "kill", "killall", "ps", "trap", "wait", "sleep", "curl", "wget", "date"),
    *("mkdir", "rm", "cp", "mv", "ln", "touch", "chmod", "tail", "head", "ls", "pip", "which"),
}
_SHELLS = {"sh", "bash", "dash", "zsh", "ash"}
_CONTAINERS = {"docker", "podman", "nerdctl"}
_WRAPPERS = {
    *(*_CONTAINERS, "exec", "env", "sudo", "nohup", "setsid", "timeout", "time", "nice", "stdbuf"),
    *("numactl", "taskset", "tini", "ssh", "srun", "sbatch", "mpirun", "enroot", "apptainer"),
}
_OTHER_ENGINES = re.compile(r"vllm|trtllm|mocker")
_IMAGE = re.compile(r"(docker://)?[^=/-][^=]*:\w[^/:=]*(:\w+)?")  # with a tag, or a digest too
_PIN = re.compile(r"(sglang|ai[-_]dynamo)(?:\[.*\])?==(.+)")
_SERVE_ONLY = ("--model-type", "--dry-run")


class Launcher(NamedTuple):
    kind: str
    before: list[Word]  # the programs that wrap it
    arguments: list[Word]


class InnerShell(NamedTuple):
    before: list[Word]
    script: Word | None  # its text, or else
    file: Word | None  # its name; with neither, it reads stdin
    arguments: list[Word]


def program(word: Word) -> str:
    return posixpath.basename(word.text)


def find_launcher(words: list[Word]) -> Launcher | None:
    for at, word in enumerate(words):
        name, rest = word.text.removeprefix("-m"), words[at + 1 :]
        is_module = name != word.text or (at and words[at - 1].text == "-m")
        if name == "dynamo.sglang" and (is_module or not at):
            return Launcher(DYNAMO, words[:at], rest)
        if name == "sglang.launch_server" or name.endswith("sglang/launch_server.py"):
            return Launcher(SGLANG, words[:at], rest)
        is_cli = not at or any(program(w) in ("sglang", "sglang.cli.main") for w in words[:at])
        if name == "serve" and is_cli:
            return Launcher(SGLANG, words[:at], _served(rest))
    return None


def find_hidden_launcher(words: list[Word]) -> Launcher | None:
    """An image's entry point or an unknown program, by the flags that follow it."""
    if _is_unknown_program(words):
        return Launcher(SGLANG, [], words) if are_server_flags(words) else None
    image = next((at for at, word in enumerate(words) if "sglang" in word.text), len(words))
    flags = words[image + 1 :]
    is_run = program(words[0]) in _CONTAINERS and flags and flags[0].text.startswith("--")
    if is_run and are_server_flags(flags):
        return Launcher(SGLANG, words[: image + 1], flags)
    return None


def are_server_flags(words: list[Word]) -> bool:
    """As against a client's or another engine's, which take a model too."""
    flags = [w.text.partition("=")[0] for w in words if w.text.startswith("--")]
    keys = set(map(setting_for, flags))
    if "--disaggregation-mode" in keys or "--model-path" not in keys:
        return "--disaggregation-mode" in keys
    foreign = [flag for flag in flags if is_known(flag) and not _is_sglangs(flag)]
    # Many programs have a --model, so with nothing else of SGLang's every flag has to fit.
    if "--model-path" in flags or keys - {None, "--model-path", "--served-model-name"}:
        return 2 * len(foreign) <= len(flags)
    return not foreign


def is_other_engine(image: Word | None) -> bool:
    return bool(image and _OTHER_ENGINES.search(image.text) and "sglang" not in image.text)


def _is_sglangs(flag: str) -> bool:
    return any(sglang_parser(release).matches(flag) for release in TESTED_RELEASES)


def _is_unknown_program(words: list[Word]) -> bool:
    """`$BIN/loadgen` and `$PYTHON bench.py` say what they run, and `$SERVE` does not."""
    before = [program(word) for word in takewhile(lambda w: not w.text.startswith("--"), words)]
    if not before or is_known(before[0]):
        return False
    is_named = any(name.endswith((".py", *SCRIPT_SUFFIXES)) for name in before)
    return not (is_named or ("-m" in before and is_known(before[-1])))


def unknown_launcher(words: list[Word]) -> Finding | None:
    """A program that we cannot follow, and that is given a model or a role in PD."""
    flags = [word.text.partition("=")[0] for word in words]
    first = next((at for at, flag in enumerate(flags) if flag.startswith("--")), 0)
    name = shown(" ".join(word.text for word in words[:first]))
    if _OTHER_ENGINES.search(" ".join(flags)):
        return None
    if _is_unknown_program(words) and "--model-path" in map(setting_for, flags):
        message = f"`{name[:80]}` is given flags that SGLang lacks, so it is taken for a client."
        return Finding("note", words[0].place, message)
    if "--disaggregation-mode" not in flags:
        return None
    message = (
        f"`{name[:80]}` is given --disaggregation-mode, but is no launcher of SGLang's, so it is "
        "not checked. Pass the command that it starts with --prefill or --decode."
    )
    return Finding("warning", words[0].place, message)


def find_shell(words: list[Word], mounts: Mounts) -> InnerShell | None:
    is_wrapped = program(words[0]) in _WRAPPERS or not is_known(words[0].text)
    for at, word in enumerate(words):
        rest = words[at + 1 :]
        if program(word) in _SHELLS:
            options = ""
            while rest and rest[0].text.startswith("-"):
                option, rest = rest[0].text, rest[1:]
                if not option.startswith("--"):
                    options, rest = options + option, rest[option.endswith("o") :]
            if "c" in options and rest:
                return InnerShell(words[:at], rest[0], None, rest[2:])
            if is_wrapped or not at:
                return InnerShell(words[:at], None, rest[0] if rest else None, rest[1:])
        if LAUNCH.search(word.text) and re.search(r"\s", word.text):  # under ssh, tmux or sbatch
            joined = " ".join(w.text for w in words[at:]).removeprefix("--wrap=")
            is_remote = program(words[0]) == "ssh"
            script = joined if is_remote else word.text.removeprefix("--wrap=")
            return InnerShell(words[:at], Word(script, word.place), None, [])
        is_script = word.text.endswith(SCRIPT_SUFFIXES) and not re.search(r"[:=]", word.text)
        if (is_wrapped or not at) and (is_script or mounts.is_shell_script(word.text)):
            return InnerShell(words[:at], None, word, rest)
    return None


def through(
    wrappers: list[Word], variables: dict[str, Word], mounts: Mounts, remarks: list[Finding]
) -> tuple[dict[str, Word], Mounts]:
    """The variables and files of a command behind `env`, `sudo`, `docker run` and the like."""
    outer, host, current = variables, mounts, ""
    texts = [word.text for word in wrappers]
    for at, word in enumerate(wrappers):
        option, value = _option(texts, at)
        keeps_all = any(text in ("-E", "--preserve-env") for text in texts[at:])
        if program(word) in (*_CONTAINERS, "ssh", "env", "sudo", "srun"):
            current, outer = program(word), variables
            if current in (*_CONTAINERS, "ssh") or (current == "sudo" and not keeps_all):
                variables = {}
            if current in _CONTAINERS:
                mounts = Mounts(host.reading)
        elif assignment := ASSIGNMENT.fullmatch(word.text):
            if texts[at - 1 : at] != ["--export"]:
                variables = variables | {assignment[1]: Word(assignment[2], word.place)}
        elif current == "env" and option in ("-u", "--unset", "-i", "--ignore-environment"):
            is_one = option in ("-u", "--unset")
            variables = {name: w for name, w in variables.items() if is_one and name != value}
        elif option in ("-e", "--env", "--export") and current in (*_CONTAINERS, "srun"):
            items = value.split(",") if option == "--export" else [value]
            if option == "--export" and "ALL" not in items:
                variables = {}
            for name, equals, text in (item.partition("=") for item in items):
                given = Word(text, word.place) if equals else outer.get(name)
                if name not in ("ALL", "NONE"):
                    variables = variables | {name: given or Word(unknown(f"${name}"), word.place)}
        elif current in _CONTAINERS and option == "--env-file":
            if file := host.read(value):
                variables = read_variables(file) | variables
            else:
                remarks.append(unseen_variables(word.place, f"the file {shown(value)}"))
                variables = host.reading.supplied_words() | variables
        elif current in _CONTAINERS and option in ("-v", "--volume") and ":" in value:
            source, target = value.split(":")[:2]
            if path := host.on_host(source):
                mounts.bound[mounts.absolute(target)] = path
            for name, content in host.texts.items():
                if (name + "/").startswith((start := host.absolute(source)) + "/"):
                    mounts.texts[mounts.absolute(target + name.removeprefix(start))] = content
        elif current in _CONTAINERS and option in ("-w", "--workdir"):
            mounts = replace(mounts, folder=mounts.absolute(value))
        elif current == "srun" and option == "--container-image":
            mounts = replace(mounts, software=Software(Word(value, word.place)))
        elif current in _CONTAINERS and "sglang" in word.text and _IMAGE.fullmatch(word.text):
            mounts = replace(mounts, software=Software(word))
    return variables, mounts


def after_install(words: list[Word], mounts: Mounts) -> Mounts:
    """With the versions of SGLang and Dynamo that `words` pin, if they run `pip install`."""
    names, software = set(map(program, words)), mounts.software
    if "install" not in names or not names & {"pip", "pip3"} or program(words[0]) == "echo":
        return mounts
    for word in words:
        if (pin := _PIN.fullmatch(word.text)) and pin[1] == "sglang":
            software = software._replace(sglang=Word(pin[2], word.place))
        elif pin:
            software = software._replace(dynamo=Word(pin[2], word.place))
    return replace(mounts, software=software)


def unseen_variables(place: str, source: str) -> Finding:
    message = f"{source} was not read. Supply its cache variables with --env NAME=VALUE."
    return Finding("warning", place, message)


def _option(texts: list[str], at: int) -> tuple[str, str]:
    word, following = texts[at], "".join(texts[at + 1 : at + 2])
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        return name, value if equals else following
    return (word[:2], word[2:] or following) if word.startswith("-") else ("", "")


def _served(words: list[Word]) -> list[Word]:
    """`sglang serve` takes two flags itself, and the model without one."""
    kept = [
        word
        for at, word in enumerate(words)
        if word.text.partition("=")[0] not in _SERVE_ONLY
        and not (at and words[at - 1].text == _SERVE_ONLY[0])
    ]
    names_model = any(setting_for(w.text.partition("=")[0]) == "--model-path" for w in kept)
    if kept and not kept[0].text.startswith("-") and (is_known(kept[0].text) or not names_model):
        kept.insert(0, Word("--model-path", kept[0].place))
    return kept
