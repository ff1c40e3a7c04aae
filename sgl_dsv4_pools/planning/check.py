"""All findings for a set of deployments, each said once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from sgl_dsv4_pools.config.releases import number
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.model import PRESETS, ModelShape
from sgl_dsv4_pools.launchfiles.command import DYNAMO, Command, Word
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import ROLES, Launch
from sgl_dsv4_pools.launchfiles.runtime import Runtime, runtime_of
from sgl_dsv4_pools.launchfiles.unknown import shown
from sgl_dsv4_pools.planning.deployments import Deployment, deployments
from sgl_dsv4_pools.planning.gpus import generation_of
from sgl_dsv4_pools.planning.models import is_another_model, named_shape
from sgl_dsv4_pools.planning.rules import dynamo
from sgl_dsv4_pools.planning.rules.fixes import parser_findings
from sgl_dsv4_pools.planning.rules.pair import pair_findings
from sgl_dsv4_pools.planning.rules.parser import VALUE, refusals
from sgl_dsv4_pools.planning.rules.server import server_findings
from sgl_dsv4_pools.planning.rules.unresolved import (
    TRIALS,
    tried,
    unknown_settings,
    unresolved_findings,
)
from sgl_dsv4_pools.planning.rules.variables import variable_findings

_ANY_V4 = replace(PRESETS["flash"], output_groups=0)

_Checked = list[tuple[Deployment, list[Finding]]]


@dataclass
class CheckReport:
    findings: list[Finding] = field(default_factory=list)
    deployments: int = 0
    unread: list[str] = field(default_factory=list)
    runtimes: list[Runtime] = field(default_factory=list)  # one for each server


@dataclass(frozen=True)
class Checker:
    release: str | None = None  # in place of the one that each command's input names
    model: ModelShape | None = None  # in place of the one that the commands name
    is_strict: bool = False

    def check(self, commands: Sequence[Command], frontends: Sequence[Command] = ()) -> CheckReport:
        """A deployment that cannot be read does not stop the others."""
        report = CheckReport()
        commands, report.findings = (commands, []) if self.model else of_v4(commands)
        by_file: dict[str, _Checked] = {}
        for deployment in deployments(commands):
            try:
                findings = list(dict.fromkeys(self._findings(deployment)))
            except ConfigError as error:
                if str(error) not in report.unread:
                    report.unread.append(str(error))
                continue
            by_file.setdefault(deployment[0].file, []).append((deployment, findings))
            report.deployments += 1
        for checked in by_file.values():
            report.findings += _with_variants(_with_conditions(checked))
        for frontend in frontends:
            runtime = runtime_of(frontend, self.release)
            report.findings += dynamo.frontend_findings(frontend, runtime, self.is_strict)
        report.runtimes = [runtime_of(command, self.release) for command in commands]
        return report

    def _findings(self, deployment: Deployment) -> Iterator[Finding]:
        for command in deployment:
            yield from command.remarks
            release = runtime_of(command, self.release).release
            yield from unresolved_findings(command, release, self.is_strict)
            yield from parser_findings(command, release, self.is_strict)
            yield from variable_findings(command, release, self.is_strict)
        if len(deployment) == 1 and (alone := deployment[0]).role in ROLES and alone.file:
            message = f"this {alone.role} server has no peer here, so it was checked alone."
            yield Finding("note", alone.place, f"{message} Give both files together.")
        if self.is_strict:
            deployment = tuple(map(self._without_refused_values, deployment))
        # Only what holds whatever the unknown values are is a finding.
        trials = range(TRIALS if any(map(unknown_settings, deployment)) else 1)
        first, *others = (list(self._by_rules(deployment, trial)) for trial in trials)
        is_partial = any(command.has_unseen_file for command in deployment)
        for finding in (f for f in first if all(f in other for other in others)):
            if is_partial and finding.severity == "error":
                message = f"unless the unread config file says otherwise, {finding.message}"
                finding = Finding("warning", finding.place, message)
            yield dynamo.with_variable(finding) if deployment[0].launcher == DYNAMO else finding

    def _by_rules(self, deployment: Deployment, trial: int) -> Iterator[Finding]:
        servers = [Launch(tried(c, trial), c.place, c.stated_role) for c in deployment]
        named, gpu = deployment[0].model, generation_of(deployment[0].gpu)
        shapes = [self.model] * len(servers) if self.model else shapes_of(servers, named)
        runtimes = [runtime_of(command, self.release) for command in deployment]
        for command, launch, shape, runtime in zip(
            deployment, servers, shapes, runtimes, strict=True
        ):
            yield from server_findings(launch, shape, runtime.release, gpu)
            if runtime.launcher == DYNAMO:
                yield from dynamo.worker_findings(command, launch, runtime, self.is_strict)
        if len(servers) == 2:
            oldest = min((runtime.release for runtime in runtimes), key=number)
            yield from pair_findings(servers, shapes, oldest, gpu)

    def _without_refused_values(self, command: Command) -> Command:
        release = runtime_of(command, self.release).release
        refused = [r.item for r in refusals(command, release) if r.kind == VALUE]
        return replace(command, typed=tuple(t for t in command.typed if t not in refused))


def of_v4(commands: Sequence[Command]) -> tuple[Sequence[Command], list[Finding]]:
    """Those that may serve V4, and a note on each other one. With none, all stay to be refused."""
    others = [c for c in commands if c.file and is_another_model(c.last("--model-path") or "")]
    kept = [command for command in commands if command not in others]
    notes = [
        Finding("note", c.place, f"{c.last('--model-path')} is not DeepSeek-V4, and is left out.")
        for c in others
    ]
    return (kept, notes) if kept else (commands, [])


def shapes_of(servers: Sequence[Launch], model: Word | None = None) -> list[ModelShape]:
    """A model of unknown size is taken to be its peer's, or else any V4."""
    named = [shape_of(launch, model) for launch in servers]
    return [shape or next(filter(None, named), _ANY_V4) for shape in named]


def shape_of(launch: Launch, model: Word | None) -> ModelShape | None:
    keys = ("--model-path", "--served-model-name")
    path, served = (shown(launch[key] or "") for key in keys)
    try:
        return named_shape([path, model.text if model else ""], served)
    except ConfigError as error:
        raise ConfigError(f"{model.place if model else launch.place_of(*keys)}: {error}") from None


def _with_conditions(checked: _Checked) -> _Checked:
    """An error on only some of a script's ways to the same lines is a warning."""
    sites: dict[object, dict[frozenset[str], set[Finding]]] = {}

    def ways(deployment: Deployment) -> dict[frozenset[str], set[Finding]]:
        return sites.setdefault(tuple((c.place, c.role, c.name) for c in deployment), {})

    def conditions(deployment: Deployment) -> frozenset[str]:
        return frozenset(each for command in deployment for each in command.conditions)

    def qualified(finding: Finding, by_way: dict[frozenset[str], set[Finding]]) -> Finding:
        without = [way for way, found in by_way.items() if finding not in found]
        if finding.severity != "error" or not without:
            return finding
        least = min((way for way in by_way if way not in without), key=len)
        other = min(without, key=lambda way: len(way ^ least))
        word, these = ("when", least - other) if least - other else ("unless", other - least)
        message = f"{word} {' and '.join(sorted(these))}: {finding.message}"
        return Finding("warning", finding.place, message)

    for deployment, findings in checked:
        ways(deployment).setdefault(conditions(deployment), set()).update(findings)
    return [(d, [qualified(finding, ways(d)) for finding in found]) for d, found in checked]


def _with_variants(checked: _Checked) -> list[Finding]:
    """A finding lists its variants unless all have it."""
    variants: dict[Finding, dict[str, None]] = {}
    for deployment, findings in checked:
        for finding in findings:
            variants.setdefault(finding, {})[deployment[0].variant] = None
    every = len({deployment[0].variant for deployment, _ in checked})
    return [
        finding._replace(variants=() if len(names) == every else tuple(names))
        for finding, names in variants.items()
    ]
