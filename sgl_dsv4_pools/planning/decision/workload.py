"""The made-up traffic that suits a file, for a plan without a trace."""

import re
from collections.abc import Sequence

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import whole_number
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.planning.decision.outline import Outline
from sgl_dsv4_pools.planning.replay import traffic
from sgl_dsv4_pools.planning.replay.made_up import LONGEST_PROMPT_TOKENS
from sgl_dsv4_pools.planning.replay.traces import MAX_TOKENS
from sgl_dsv4_pools.planning.server_plan import ServerPlan

_IN_NAME = re.compile(r"(?<![a-z\d])c(\d{1,6})(?![a-z\d])")  # as in "dep8-c256-mtp"


def stated_concurrency(command: Command, outline: Outline) -> int | None:
    """The highest in a recipe's benchmark, or else the one in its name."""
    stated = outline.recipe_value(command, "benchmark", "concurrencies")
    listed = " ".join(node.value for node in stated.one_or_more() if isinstance(node.value, str))
    name = outline.recipe_value(command, "name").value
    counts = re.findall(r"\d{1,6}", listed) or _IN_NAME.findall(name if type(name) is str else "")
    return max(map(int, counts), default=0) or None


def made_up_traffic(
    command: Command,
    outline: Outline,
    plans: Sequence[ServerPlan],
    concurrency: int | None,
    notes: list[str],
) -> traffic.Traffic:
    """A recipe's benchmark of one prompt length sends random prompts, which share nothing."""
    concurrency = concurrency or stated_concurrency(command, outline) or traffic.DEFAULT_CONCURRENCY
    length = outline.recipe_value(command, "benchmark", "isl")
    if length.value is not None:
        try:
            return traffic.unrelated(concurrency, whole_number(length.value, "isl", 1, MAX_TOKENS))
        except ConfigError as error:
            notes.append(f"{length.place}: {error}. It is not used.")
    limits = [plan.capacity.device.tokens for plan in plans]
    limits += filter(None, (plan.launch.context_tokens for plan in plans))
    return traffic.agentic(concurrency, min([*limits, LONGEST_PROMPT_TOKENS]))
