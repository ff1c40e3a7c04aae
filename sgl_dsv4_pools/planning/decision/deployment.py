"""A file's deployment, with a plan for each group of its workers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Command, Reading
from sgl_dsv4_pools.launchfiles.runtime import runtime_of
from sgl_dsv4_pools.planning.decision.fleet import WorkerGroup, worker_groups
from sgl_dsv4_pools.planning.decision.nodes import NodeSharing, node_sharing
from sgl_dsv4_pools.planning.decision.outline import Outline
from sgl_dsv4_pools.planning.plan_options import PlanOptions
from sgl_dsv4_pools.planning.plan_settings import start_from
from sgl_dsv4_pools.planning.replay.curve import Workers
from sgl_dsv4_pools.planning.server_plan import ServerPlan, plan_server


class Member(NamedTuple):
    group: WorkerGroup
    plan: ServerPlan

    @property
    def is_decode(self) -> bool:
        return self.plan.launch.role == "decode"


@dataclass(frozen=True)
class Deployment:
    members: list[Member]  # the chosen server's first
    unplanned: list[str]  # why each of the other groups could not be planned
    outline: Outline
    release: str | None  # by --sglang
    servers: Sequence[Command]  # all of the file's, planned or not
    frontends: Sequence[Command]
    sharing: NodeSharing

    @property
    def chosen(self) -> ServerPlan:
        return self.members[0].plan

    @property
    def command(self) -> Command:
        return self.members[0].group.commands[0]

    @property
    def host_node_bytes(self) -> int:
        sizes = ((m.plan.report["host_bytes_per_node"], m.group.workers) for m in self.members)
        return self.sharing.node_bytes(sizes)

    def in_role(self, is_decode: bool) -> list[Member]:
        return [member for member in self.members if member.is_decode == is_decode]

    def workers(self, is_decode: bool) -> Workers:
        return [(m.plan.capacity, m.group.workers) for m in self.in_role(is_decode)]

    def with_plans(self, is_decode: bool, plans: Sequence[ServerPlan]) -> "Deployment":
        """`plans` take the places of those of `in_role`."""
        new = iter(plans)
        members = [
            m._replace(plan=next(new)) if m.is_decode == is_decode else m for m in self.members
        ]
        return replace(self, members=members)


def plan_deployment(
    chosen: Command,
    commands: Sequence[Command],
    options: PlanOptions,
    reading: Reading,
    outline: Outline,
    notes: list[str],
) -> Deployment:
    """Raises only if the chosen server cannot be planned."""
    release = reading.release
    frontends = [each for each in reading.frontends if each.variant == chosen.variant]
    deployment = Deployment([], [], outline, release, commands, frontends, NodeSharing())
    groups = worker_groups(chosen, commands, outline, notes)
    for group in groups:
        command = group.commands[0]
        own = options.for_role(group.role, chosen.role, [each.role for each in groups])
        try:
            plan = plan_server(start_from(command, runtime_of(command, release).release), own)
        except ConfigError as error:
            if command is chosen:
                raise
            deployment.unplanned.append(f"The server at {command.place} cannot be planned: {error}")
        else:
            deployment.members.append(Member(group, plan))
    planned = sum(len(group.commands) for group in groups)
    if planned < len(commands):
        notes.append(
            f"The file has {len(commands) - planned:,} more servers, in other deployments or "
            "variants. They are not planned; --server N picks one of them."
        )
    return _with_shared_nodes(deployment)


def _with_shared_nodes(deployment: Deployment) -> Deployment:
    prefills = deployment.in_role(is_decode=False)
    if not prefills:
        return deployment
    plans, workers = [m.plan for m in prefills], sum(m.group.workers for m in prefills)
    sharing = node_sharing(prefills[0].group.commands[0], plans, workers, deployment.outline)
    if sharing.workers > 1 and (node_bytes := plans[0].options.node_bytes):
        plans = [plan.with_options(node_bytes=node_bytes // sharing.workers) for plan in plans]
    return replace(deployment.with_plans(False, plans), sharing=sharing)
