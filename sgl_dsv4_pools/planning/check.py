"""All findings for a set of deployments, each said once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.model import PRESETS, ModelShape
from sgl_dsv4_pools.planning.findings import Finding
from sgl_dsv4_pools.planning.inputs.recipes import Deployment
from sgl_dsv4_pools.planning.launch import Launch
from sgl_dsv4_pools.planning.models import named_shape
from sgl_dsv4_pools.planning.rules.pair import pair_findings
from sgl_dsv4_pools.planning.rules.server import server_findings

_ANY_V4 = replace(PRESETS["flash"], output_groups=0)


def check(
    deployments: Sequence[Deployment], release: str, model: ModelShape | None = None
) -> list[Finding]:
    """A finding lists its variants unless all have it."""
    variants: dict[Finding, dict[str, None]] = {}
    for deployment in deployments:
        for finding in _findings(deployment, release, model):
            variants.setdefault(finding, {})[deployment.variant] = None
    every = len({deployment.variant for deployment in deployments})
    return [
        finding._replace(variants=() if len(names) == every else tuple(names))
        for finding, names in variants.items()
    ]


def shapes_of(deployment: Deployment) -> list[ModelShape]:
    """A model of unknown size is taken to be its peer's, or else any V4."""
    named = [_shape(deployment, launch) for launch in deployment.servers]
    return [shape or next(filter(None, named), _ANY_V4) for shape in named]


def _findings(deployment: Deployment, release: str, model: ModelShape | None) -> Iterator[Finding]:
    servers, gpu = deployment.servers, deployment.gpu
    shapes = [model] * len(servers) if model else shapes_of(deployment)
    for launch, shape in zip(servers, shapes, strict=True):
        yield from server_findings(launch, shape, release, gpu)
    if len(servers) == 2:
        yield from pair_findings(servers, shapes, release, gpu)


def _shape(deployment: Deployment, launch: Launch) -> ModelShape | None:
    keys = ("--model-path", "--served-model-name")
    paths = [launch[keys[0]], deployment.model.value]
    try:
        return named_shape([path for path in paths if isinstance(path, str)], launch[keys[1]])
    except ConfigError as error:
        place = deployment.model.place if deployment.model.value else launch.place_of(*keys)
        raise ConfigError(f"{place}: {error}") from None
