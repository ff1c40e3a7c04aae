"""Which of a file's servers run together with the chosen one, and how many workers each is."""

from collections.abc import Sequence
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import whole_number
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.documents import STDIN, Node
from sgl_dsv4_pools.launchfiles.launch import setting_for
from sgl_dsv4_pools.launchfiles.runtime import runtime_of
from sgl_dsv4_pools.planning.decision.outline import Outline, child
from sgl_dsv4_pools.planning.deployments import deployments

MAX_WORKERS = 4096
_COUNT_PODS = ("Deployment", "StatefulSet", "ReplicaSet")  # the other kinds count whole workers


class WorkerGroup(NamedTuple):
    """Workers with the same cache settings."""

    commands: list[Command]  # one for each worker or node that the file spells out
    workers: int

    @property
    def role(self) -> str:
        return self.commands[0].role


def choose_server(
    commands: Sequence[Command], number: int | None, role: str | None, outline: Outline
) -> Command:
    """By its number, or else the first in `role`, or else the first that prefills and runs."""
    if number is not None and number > len(commands):
        raise ConfigError(f"--server is {number}, and the file has {len(commands)}. Lower it.")
    ranked = sorted(
        commands, key=lambda c: (c.role != role, c.role == "decode", _is_off(c, outline))
    )
    return commands[number - 1] if number else ranked[0]


def worker_groups(
    chosen: Command, commands: Sequence[Command], outline: Outline, notes: list[str]
) -> list[WorkerGroup]:
    """The chosen server's group comes first."""
    alike: dict[object, list[Command]] = {}
    for command in _running_with(chosen, commands, outline):
        settings = frozenset((key, t.text) for t in command.typed if (key := setting_for(t.name)))
        alike.setdefault((command.role, settings), []).append(command)
    if chosen.file == STDIN or chosen.file.startswith("/dev/"):
        notes.append(
            "From a pipe, each server counts as one worker, a recipe's benchmark is not read, and "
            "the changes are given as for a script. Save it as a file to plan all of it."
        )
    return [WorkerGroup(some, _workers(some, outline, notes)) for some in alike.values()]


def _running_with(chosen: Command, commands: Sequence[Command], outline: Outline) -> list[Command]:
    """A recipe's variants, a script's branches and Compose's profiles are alternatives."""
    pairs = [pair for pair in deployments(commands) if len(pair) == 2]

    def peers_of(server: Command) -> list[Command]:
        return [c for pair in pairs if server in pair for c in pair if c is not server]

    def starts_with(one: Command, other: Command) -> bool:
        is_apart = one.profiles and other.profiles and one.profiles.isdisjoint(other.profiles)
        return _traits(one) == _traits(other) and not is_apart

    def running(servers: Sequence[Command]) -> list[Command]:
        return [server for server in servers if not _is_off(server, outline)]

    peers = peers_of(chosen)
    peers = running(peers) or peers  # a role that is scaled to nothing is still needed
    siblings = running(peers_of(peers[0]) if peers else commands)
    return [
        chosen,
        *(c for c in siblings if c is not chosen and starts_with(chosen, c)),
        *(c for c in peers if starts_with(peers[0], c)),
    ]


def _traits(command: Command) -> tuple[object, ...]:
    """What the workers of one role have in common."""
    model = command.last("--model-path"), command.last("--served-model-name")
    release = runtime_of(command).release
    return command.role, command.variant, command.conditions, command.namespace, model, release


def _is_off(command: Command, outline: Outline) -> bool:
    return _replicas(command, outline).value == "0"


def _workers(commands: Sequence[Command], outline: Outline, notes: list[str]) -> int:
    first, role = commands[0], commands[0].role.replace("null", "agg")
    if outline.recipe(first):
        stated = outline.recipe_value(first, "roles", role, "workers")
        if stated.value is None:
            stated = outline.recipe_value(first, "resources", f"{role}_workers")
        return _count(stated, notes)
    text = first.last("--nnodes") or "1"
    nodes = max(int(text), 1) if text.isdecimal() else 1
    pods, by_workload = 0, dict[str, int]()
    for command in commands:
        position = outline.container(command) or outline.of(command)
        kind = child(position.nodes[0], "kind").value if position else None
        stated = _replicas(command, outline)
        if kind is None or kind in _COUNT_PODS:
            pods += _count(stated, notes)
        else:  # a leader's and a worker's template belong to the same workers
            by_workload[stated.place if stated.value else command.name] = _count(stated, notes)
    return ceil_div(pods, nodes) + sum(by_workload.values())


def _replicas(command: Command, outline: Outline) -> Node:
    positions = filter(None, (outline.container(command), outline.of(command)))
    around = (each.node for position in positions for each in position.ancestors())
    keys = (("replicas",), ("deploy", "replicas"), ("scale",))
    found = (child(node, *key) for node in around for key in keys)
    return next((node for node in found if node.value is not None), Node(None, command.place))


def _count(stated: Node, notes: list[str]) -> int:
    if stated.value is None:
        return 1
    try:
        return whole_number(stated.value, "the number of workers", 1, MAX_WORKERS)
    except ConfigError as error:
        notes.append(f"{stated.place}: {error}. One is planned.")
        return 1
