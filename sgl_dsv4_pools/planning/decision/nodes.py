"""How many of the workers that prefill share a node, and so its memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.planning.decision.outline import Outline, child
from sgl_dsv4_pools.planning.server_plan import ServerPlan


class NodeSharing(NamedTuple):
    workers: int = 1
    caveat: str = ""

    def node_bytes(self, groups: Iterable[tuple[int, int]]) -> int:
        """Of the fullest node. Each group is a worker's bytes, and the number of such workers."""
        sizes = (size for size, count in groups for _ in range(min(count, self.workers)))
        return sum(sorted(sizes, reverse=True)[: self.workers])


def node_sharing(
    command: Command, plans: Sequence[ServerPlan], workers: int, outline: Outline
) -> NodeSharing:
    """`command` is one of the `workers` that prefill, and `plans` are those of all of them."""
    gpus = min(max(plan.launch.ranks_a_node, 1) * plan.launch.replicas for plan in plans)
    fitting = min(workers, plans[0].gpus_a_node // gpus)
    if nodes := _stated_nodes(command, outline):
        sharing = ceil_div(workers, nodes)
    elif _is_on_one_machine(command, outline) and plans[0].launch["--nnodes"] == 1:
        sharing = fitting
    elif fitting > 1:
        caveat = (
            "The file does not show which workers share a node, so each is taken to have its own. "
            "If several share one, give each worker's part as --node-dram."
        )
        return NodeSharing(1, caveat)
    else:
        sharing = 1
    if sharing <= 1:
        return NodeSharing()
    caveat = (
        f"{sharing:,} workers are taken to share a node. Its host memory is their sum, and each "
        "gets an equal part of any --node-dram."
    )
    return NodeSharing(sharing, caveat)


def _stated_nodes(command: Command, outline: Outline) -> int:
    """0 unless a recipe gives them."""
    role = command.role.replace("null", "agg")
    for keys in (("roles", role, "nodes"), ("resources", f"{role}_nodes")):
        text = outline.recipe_value(command, *keys).value
        if isinstance(text, str) and text.isdecimal():
            return int(text[:9])
    return 0


def _is_on_one_machine(command: Command, outline: Outline) -> bool:
    """As a script's and Compose's servers are, while a scheduler places the others."""
    position = outline.container(command) or outline.of(command)
    is_manifest = position is not None and child(position.nodes[0], "kind").value is not None
    return not is_manifest and outline.recipe(command) is None
