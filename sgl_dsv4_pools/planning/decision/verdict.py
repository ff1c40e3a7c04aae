"""The answer, from the figures with the plugin and without it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sgl_dsv4_pools.config.quantities import show_bytes
from sgl_dsv4_pools.planning.decision.effects import Effects

NOTABLE = 0.05  # a smaller difference is within the models' error
ADOPT, MAYBE, NO_GAIN, UNKNOWN = "adopt", "maybe", "no-gain", "unknown"


class Verdict(NamedTuple):
    answer: str
    summary: str
    reasons: list[str]


class Use(NamedTuple):
    """A gain that matters only to some."""

    condition: str
    reason: str


def saved(before: int | None, after: int | None) -> float:
    """The share of `before` that is gone. It is negative if `after` is larger."""
    return 1 - after / before if before and after is not None else 0


def verdict_on(
    stock: Effects, ours: Effects, needs: Sequence[Use], has_plugin: bool, is_host_idle: bool
) -> Verdict:
    """`needs` are the things in the file that work only with the plugin."""
    gains, losses = list(_gains(stock, ours)), list(_losses(stock, ours))
    uses = [*needs, *_uses(stock, ours)]
    if (smaller := _smaller_host_tier(stock, ours)) and is_host_idle:
        idle = "This traffic would do as well with no host tier, on stock SGLang too."
        uses.append(Use("if your real traffic needs its host tier", f"{smaller} {idle}"))
    elif smaller:
        gains.append(smaller)
    reasons = [*gains, *(use.reason for use in uses), *losses, *_unchanged(stock, ours)]
    verb = "Keep" if has_plugin else "Adopt"
    if gains and not losses:
        return Verdict(ADOPT, f"{verb} the plugin: it gains here.", reasons)
    if gains:
        return Verdict(MAYBE, f"{verb} the plugin only if its gain outweighs its loss.", reasons)
    if uses:
        conditions = ", or ".join(use.condition for use in uses)
        return Verdict(MAYBE, f"{verb} the plugin {conditions}.", reasons)
    summary = (
        "With these settings and this traffic, the plugin gains no capacity and saves no work."
    )
    return Verdict(NO_GAIN, summary, reasons)


def _uses(stock: Effects, ours: Effects) -> Iterator[Use]:
    if (share := saved(stock.sent_bytes, ours.sent_bytes)) >= NOTABLE:
        yield Use(
            "if the link from prefill to decode limits you",
            f"Prefill sends decode {share:.0%} fewer bytes: {show_bytes(ours.sent_bytes or 0)} a "
            f"request in place of {show_bytes(stock.sent_bytes or 0)}. With the plugin, decode "
            "can keep the prefixes that it has received.",
        )
    if saved(stock.misrouted_tokens, ours.misrouted_tokens) >= NOTABLE:
        yield Use(
            "if your router sometimes sends a turn to another DP rank",
            f"Such a turn computes {ours.misrouted_tokens:,} tokens in place of "
            f"{stock.misrouted_tokens:,}, because the ranks of a node read each other's caches.",
        )
    if (share := saved(stock.restart_tokens, ours.restart_tokens)) >= NOTABLE:
        yield Use("if prefill restarts often", f"A restart loses {share:.0%} fewer tokens.")
    before, after = stock.host_tokens, ours.host_tokens
    if before and after and saved(after, before) >= NOTABLE:
        yield Use(
            "if your traffic outgrows stock SGLang's host tier",
            f"The same host memory holds up to {after / before:.1f} times as many tokens.",
        )


def _gains(stock: Effects, ours: Effects) -> Iterator[str]:
    if (share := saved(stock.computed_tokens, ours.computed_tokens)) >= NOTABLE:
        yield (
            f"Prefill computes {share:.0%} fewer tokens: {ours.computed_tokens:,} a request in "
            f"place of {stock.computed_tokens:,}."
        )
    for before, after in _gpu_tokens(stock, ours):
        if saved(after, before) >= NOTABLE:
            yield f"The GPUs hold {after / before:.1f} times as many tokens."


def _smaller_host_tier(stock: Effects, ours: Effects) -> str | None:
    if not ours.host_tokens or saved(stock.host_node_bytes, ours.host_node_bytes) < NOTABLE:
        return None
    return (
        f"The host tier takes {show_bytes(ours.host_node_bytes or 0)} of a node's memory in "
        f"place of {show_bytes(stock.host_node_bytes or 0)}."
    )


def _losses(stock: Effects, ours: Effects) -> Iterator[str]:
    if (share := -saved(stock.computed_tokens, ours.computed_tokens)) >= NOTABLE:
        yield f"Prefill computes {share:.0%} more tokens."
    for before, after in _gpu_tokens(stock, ours):
        if saved(before, after) >= NOTABLE:
            yield f"The GPUs hold {saved(before, after):.0%} fewer tokens."


def _unchanged(stock: Effects, ours: Effects) -> Iterator[str]:
    pairs = {
        "the tokens that prefill computes": (stock.computed_tokens, ours.computed_tokens),
        "the bytes that it sends": (stock.sent_bytes, ours.sent_bytes),
    }
    same = [what for what, pair in pairs.items() if pair[0] and abs(saved(*pair)) < NOTABLE]
    if same:
        yield f"There is no gain in {' or in '.join(same)}."


def _gpu_tokens(stock: Effects, ours: Effects) -> Iterator[tuple[int, int]]:
    for before, after in (
        (stock.prefill_gpu_tokens, ours.prefill_gpu_tokens),
        (stock.decode_gpu_tokens, ours.decode_gpu_tokens),
    ):
        if before and after:
            yield before, after
