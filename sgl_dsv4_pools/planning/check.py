"""All findings for a set of deployments, each said once."""

from collections.abc import Iterator, Sequence

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.model import PRESETS, ModelShape
from sgl_dsv4_pools.planning.findings import Finding
from sgl_dsv4_pools.planning.launch import Launch
from sgl_dsv4_pools.planning.models import named_shape
from sgl_dsv4_pools.planning.pair_rules import pair_findings
from sgl_dsv4_pools.planning.recipes import Deployment
from sgl_dsv4_pools.planning.server_rules import server_findings

_ORDER = ("error", "warning", "note")


def check(
    deployments: Sequence[Deployment], release: str, model: ModelShape | None = None
) -> list[Finding]:
    """A finding lists its variants unless all have it."""
    variants: dict[Finding, dict[str, None]] = {}
    for deployment in deployments:
        for finding in _findings(deployment, release, model):
            variants.setdefault(finding, {})[deployment.variant] = None
    every = len({deployment.variant for deployment in deployments})
    findings = [
        finding._replace(variants=() if len(names) == every else tuple(names))
        for finding, names in variants.items()
    ]
    return sorted(findings, key=lambda finding: _ORDER.index(finding.severity))


def shapes_of(deployment: Deployment) -> list[ModelShape]:
    """Flash stands in for a V4 of unknown size: no rule tells the two apart."""
    named = [_shape(deployment, launch) for launch in deployment.servers]
    return [shape or next(filter(None, named), PRESETS["flash"]) for shape in named]


def _findings(deployment: Deployment, release: str, model: ModelShape | None) -> Iterator[Finding]:
    servers, gpu = deployment.servers, deployment.gpu
    shapes = [model] * len(servers) if model else shapes_of(deployment)
    for launch, shape in zip(servers, shapes, strict=True):
        yield from server_findings(launch, shape, release, gpu)
    if len(servers) == 2:
        yield from pair_findings(servers, shapes, release, gpu)


def _shape(deployment: Deployment, launch: Launch) -> ModelShape | None:
    keys = ("--model-path", "--served-model-name")
    names = [deployment.model.value, *(launch[key] for key in keys)]
    try:
        return named_shape([name for name in names if name and isinstance(name, str)])
    except ConfigError as error:
        place = deployment.model.place if deployment.model.value else launch.place_of(*keys)
        raise ConfigError(f"{place}: {error}") from None
