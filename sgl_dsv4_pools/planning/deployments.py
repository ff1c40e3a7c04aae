"""Which of the servers that were read are each other's peers."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.launch import ROLES

MAX_PAIRS = 100_000  # to choose from
_ROLE_WORDS = re.compile(r"prefill|decode|leader|worker|(?<![a-z])[pd](?![a-z])|[\W_]")

Deployment = tuple[Command, ...]  # a prefill and a decode server, or one server


class _Affinity(NamedTuple):
    """Compared in this order."""

    namespace: bool
    model: bool
    file: bool
    folder: bool
    name: bool
    conditions: int


def deployments(commands: Sequence[Command]) -> list[Deployment]:
    """Servers pair inside the group that deploys both roles. The rest find their nearest."""
    groups: dict[str, list[Command]] = {}
    for command in commands:
        groups.setdefault(command.group or command.place, []).append(command)
    whole = [g for g in groups.values() if set(ROLES) <= {command.role for command in g}]
    grouped = {id(command) for group in whole for command in group}
    rest = [command for command in commands if id(command) not in grouped]
    pairs = [pair for group in (*whole, rest) for pair in _pairs(group)]
    paired = {id(command) for pair in pairs for command in pair}
    return [*pairs, *((command,) for command in commands if id(command) not in paired)]


def _pairs(commands: list[Command]) -> Iterator[Deployment]:
    prefills, decodes = ([c for c in commands if c.role == role] for role in ROLES)
    if len(prefills) * len(decodes) > MAX_PAIRS:
        raise ConfigError(
            f"{len(prefills):,} prefill and {len(decodes):,} decode servers are over the limit of "
            f"{MAX_PAIRS:,} possible pairs. Check a part at a time."
        )
    traits = {id(command): _traits(command) for command in (*prefills, *decodes)}

    def affinity(one: Command, other: Command) -> _Affinity:
        same = (a == b for a, b in zip(traits[id(one)], traits[id(other)], strict=True))
        near = _Affinity(*same, -len(one.conditions ^ other.conditions))  # type: ignore[call-arg]
        return near._replace(name=near.name or _start_together(one, other))

    table = [[affinity(prefill, decode) for decode in decodes] for prefill in prefills]
    best_of_decode = [max(column) for column in zip(*table, strict=True)]
    for prefill, row in zip(prefills, table, strict=True):
        best = max(row, default=None)
        for decode, near, nearest in zip(decodes, row, best_of_decode, strict=True):
            # A manifest without a namespace may be applied in any.
            may_pair = near.namespace or not (prefill.namespace and decode.namespace)
            is_related = may_pair and (near.model or near.file)
            if near == best == nearest or (near in (best, nearest) and is_related):
                yield prefill, decode


def _start_together(one: Command, other: Command) -> bool:
    """Then a router may join any two, whatever their names."""
    is_apart = one.profiles and other.profiles and one.profiles.isdisjoint(other.profiles)
    return bool(one.group) and one.group == other.group and not is_apart


def _traits(command: Command) -> tuple[object, ...]:
    model = command.last("--served-model-name") or command.last("--model-path")
    name = _ROLE_WORDS.sub("", (command.name or os.path.basename(command.file)).lower())
    return command.namespace, model, command.file, os.path.dirname(command.file), name
