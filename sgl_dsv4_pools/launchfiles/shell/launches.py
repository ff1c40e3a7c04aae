"""The lines of a script that start a server, as commands."""

from dataclasses import dataclass, field, replace

from sgl_dsv4_pools.launchfiles.command import (
    DYNAMO,
    SGLANG,
    Command,
    Word,
    typed_flags,
    typed_variables,
)
from sgl_dsv4_pools.launchfiles.config_files import dynamo_mode, with_config
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import ROLES, setting_for
from sgl_dsv4_pools.launchfiles.mounts import Mounts
from sgl_dsv4_pools.launchfiles.shell import programs
from sgl_dsv4_pools.launchfiles.shell.state import Run, Scope
from sgl_dsv4_pools.launchfiles.unknown import MARK, shown


@dataclass
class _Launch:
    launcher: str | None  # None for bare flags
    words: list[Word]
    variables: dict[str, Word]
    mounts: Mounts
    place: str
    remarks: list[Finding]


@dataclass
class Launches:
    run: Run
    is_pasted: bool = False  # then flags need no program, and lines no backslash
    found: list[_Launch] = field(default_factory=list)
    others: list[_Launch] = field(default_factory=list)  # pasted flags of an unknown program

    def add(self, words: list[Word], variables: dict[str, Word], scope: Scope) -> bool:
        """False if `words` start no server themselves."""
        first, place = words[0]
        if first.startswith(("--", "\u2013", "\u2014")):
            return self._add_flags(words, variables, scope)
        if any(word.text.removeprefix("-m") == programs.FRONTEND for word in words):
            return self._add_frontend(words, variables, scope)
        launcher = programs.find_launcher(words) or programs.find_hidden_launcher(words)
        if launcher is None:
            flags = [at for at, word in enumerate(words) if word.text.startswith("--")]
            if self.is_pasted and flags:
                variables, _ = programs.through(words[: flags[0]], variables, scope.mounts, [])
                self.others.append(
                    _Launch(None, words[flags[0] :], variables, scope.mounts, place, [])
                )
            return False
        if {"-h", "--help"} & {word.text for word in launcher.arguments}:
            return True
        remarks: list[Finding] = []
        variables, mounts = programs.through(launcher.before, variables, scope.mounts, remarks)
        for name, items in scope.values.items():
            if setting_for(name) and name not in variables and "0" in items:
                message = f"{name} is set here, and does not reach the server. " + (
                    "Pass it on to the program that starts it."
                    if name in scope.exported
                    else "Export it."
                )
                remarks.append(Finding("warning", items["0"].place, message))
        self.found.append(
            _Launch(launcher.kind, launcher.arguments, variables, mounts, place, remarks)
        )
        return True

    def commands(self) -> list[Command]:
        return [self._command(launch) for launch in self.found or self.others[-1:]]

    def _add_flags(self, words: list[Word], variables: dict[str, Word], scope: Scope) -> bool:
        first, place = words[0]
        if self.is_pasted and self.found:
            self.found[-1].words += words
        elif self.is_pasted:
            self.found.append(_Launch(None, words, variables, scope.mounts, place, []))
        else:
            message = (
                f"this line starts with {shown(first)[:60]}, so no server gets its flags. "
                "End the line before it with a backslash, and nothing after that."
            )
            self.run.remarks.append(Finding("warning", place, message))
        return True

    def _add_frontend(self, words: list[Word], variables: dict[str, Word], scope: Scope) -> bool:
        at = next(at for at, word in enumerate(words) if word.text.endswith(programs.FRONTEND))
        variables, mounts = programs.through(words[:at], variables, scope.mounts, [])
        typed = (*typed_variables(variables), *typed_flags(words[at + 1 :]))
        mounts.reading.frontends.append(Command(typed, words[0].place, DYNAMO, mounts.software))
        return True

    def _command(self, launch: _Launch) -> Command:
        words, variables = launch.words, dict(launch.variables)
        if launch.launcher is None:  # bare flags may have variables among them
            for word in words:
                if (found := programs.ASSIGNMENT.fullmatch(word.text)) and found[1].isupper():
                    variables[found[1]] = Word(found[2], word.place)
                    words = [other for other in words if other is not word]
        self._choose_role(words)
        resolved = self.run.resolved
        typed = (
            *typed_variables({name: resolved(word) for name, word in variables.items()}),
            *typed_flags(new for word in words if (new := resolved(word)).text or not word.text),
        )
        command = Command(
            typed,
            launch.place,
            launch.launcher or SGLANG,
            launch.mounts.software,
            remarks=tuple(launch.remarks),
            is_whole=launch.launcher is not None,
        )
        command = with_config(command, launch.mounts)
        command = dynamo_mode(command) if command.launcher == DYNAMO else command
        return replace(command, conditions=self.run.assumed)

    def _choose_role(self, words: list[Word]) -> None:
        """A script that is told its role is checked in both."""
        for item in typed_flags(map(self.run.resolved, words)):
            mode = item.text or ""
            if setting_for(item.name) == "--disaggregation-mode" and MARK.fullmatch(mode):
                self.run.choose(mode, ROLES, item.place)
