"""The decision on a deployment as text, for a reader who does not know the plugin."""

import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sgl_dsv4_pools.cli.output import one_line, table
from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.config.quantities import show_bytes
from sgl_dsv4_pools.planning.decision.outline import line_of
from sgl_dsv4_pools.planning.decision.verdict import NOTABLE, saved
from sgl_dsv4_pools.planning.replay.traffic import AGENTIC, TRACE, UNRELATED

_WIDTH = 100
_OTHER_ROLE = [f"for {kind}" for kind in (features.PREFILL, features.DECODE, features.PREFILLING)]
_ROLES = {"prefill": "prefill", "decode": "decode", "null": "single"}


class _Row(NamedTuple):
    label: str
    basis: str
    is_cost: bool = True
    show: Callable[[int], str] = "{:,}".format


_ROWS = {
    "computed_tokens": _Row("tokens computed, a request", "modelled"),
    "sent_bytes": _Row("KV sent to decode, a request", "modelled", show=show_bytes),
    "restart_tokens": _Row("tokens lost, a prefill restart", "modelled"),
    "misrouted_tokens": _Row("tokens computed, a misrouted turn", "modelled"),
    "prefill_gpu_tokens": _Row("tokens on prefill's GPUs", "computed", is_cost=False),
    "decode_gpu_tokens": _Row("tokens on decode's GPUs", "computed", is_cost=False),
    "host_tokens": _Row("tokens in host memory, at most", "computed", is_cost=False),
    "host_node_bytes": _Row("host memory, a node", "computed", show=show_bytes),
}
_TRAFFIC = {
    TRACE: "your trace, {concurrency:,} conversations at a time, with prompts of "
    "{mean_prompt_tokens:,} tokens on average.",
    AGENTIC: "made-up agentic conversations, {concurrency:,} at a time, with prompts of "
    "{mean_prompt_tokens:,} tokens on average. --concurrency sets their number, and --trace "
    "replays your own.",
    UNRELATED: "made-up prompts of {mean_prompt_tokens:,} tokens that share no prefix, as in the "
    "recipe's benchmark. --trace replays your own.",
}
_PURPOSES = {
    features.POOLS: "lays the cache out for the features below",
    features.HANDOFF: "sends the KV with less overhead",
    features.GATHER: "packs scattered pages into fewer writes",
    features.EARLY_SEND: "starts some sends sooner",
    features.MAPPED: "copies straight into decode's GPU, if both are on one node",
    features.BEST_FIT: "gives a prompt adjacent pages, for fewer writes",
    features.PAIRING: "refuses a mismatched peer, and fails a dead peer's requests",
    features.LAYOUT_CHECK: "refuses a peer whose cache has another layout",
    features.WEIGHTS_CHECK: "refuses a peer that has other weights",
    features.VERIFY: "lets dsv4-pools verify test the transfer",
    features.CHECKSUM: "checks the transfers of live requests",
    features.RETRACTION: "keeps a retracted request in host memory, to resume it",
    features.DECODE_CACHE: "keeps prefixes, so that they are not sent again",
    features.AFFINITY: "returns a conversation to its DP rank",
    features.PREFILL_AFFINITY: "prefills on the DP rank that has the prefix, if none is named",
    features.WINDOW_FIT: "keeps a long prompt from hanging on a small SWA pool",
    features.HOST: "gives HiCache one pool for all pages, and faster loads",
    features.HOST_SHARING: "keeps one host copy for a TP group, not one a rank",
    features.HOST_EXCHANGE: "has each rank load only its share of that copy",
    features.NEIGHBOURS: "hits what another rank of the node holds",
    features.HOST_DIR: "keeps the host tier over a restart",
    features.STORAGE_CHECK: "reads only the stored pages of the same weights",
    features.SPARSE_SWA: "stores only the SWA pages that are likely to give a hit",
    features.INDEXER: "bounds the indexer's scratch memory",
    features.SHARD: "splits the KV over the TP ranks",
}


def decision_sections(plan: dict[str, Any]) -> list[str]:
    decision = plan["decision"]
    points = [*decision["reasons"], *decision["prospects"]]
    if decision["figures"]:
        points.append(
            f"Both sides are compared on SGLang {plan['sglang']}. If your image has another "
            "release, adopting the plugin also means changing the image."
        )
        points.append(
            "Speed and the handling of faults are not modelled. The features for those are listed "
            "below, and docs/performance.md has what was measured."
        )
    sections = [
        "\n".join([_wrapped(decision["summary"]), *(_wrapped(point, "- ") for point in points)]),
        "\n".join(map(_wrapped, _deployment(plan))),
    ]
    if decision["figures"]:
        sections += [_figures(decision["figures"]), _wrapped(" ".join(_limits(decision)))]
    elif decision["caveats"]:
        sections.append(_wrapped(" ".join(decision["caveats"])))
    role = next(_ROLES[w["role"]] for w in decision["workers"] if w["place"] == plan["place"])
    heading = (
        f"In detail, with the plugin: server {plan['server']} of the file ({role}). --server N or "
        "--disaggregation-mode picks another. Ours is the plugin, and here stock gets the "
        "same host memory. Windows are SWA pages; docs/glossary.md has the other terms."
    )
    return [*sections, "\n".join(_changes(plan)), "\n".join(_features(decision)), _wrapped(heading)]


def _wrapped(text: str, mark: str = "") -> str:
    return textwrap.fill(
        one_line(text),
        _WIDTH,
        initial_indent=mark,
        subsequent_indent=" " * len(mark),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _deployment(plan: dict[str, Any]) -> Iterator[str]:
    decision, traffic = plan["decision"], plan["decision"]["traffic"]
    groups = (
        f"{_counted(group['workers'], _ROLES[group['role']] + ' worker')} of "
        f"{_counted(group['gpus'], 'GPU')} in {_counted(group['dp_groups'], 'DP rank')}"
        for group in decision["workers"]
    )
    yield f"Workers: {'; '.join(groups)}."
    hint = "" if "--sglang" in decision["runtime"] else " --sglang names another release."
    yield f"Software: {decision['runtime']}.{hint}"
    line, stated = _TRAFFIC[traffic["kind"]].format(**traffic), traffic["stated_concurrency"]
    if traffic["kind"] != UNRELATED and stated not in (None, traffic["concurrency"]):
        line += f" The recipe is for --concurrency {stated}."
    yield f"Traffic: {line}"


def _figures(figures: dict[str, dict[str, int | None]]) -> str:
    titles = {"now": "as it stands", "stock": "stock, changed", "planned": "with the plugin"}
    if figures.get("now") == figures["stock"]:
        del titles["stock"]
    columns = [name for name in titles if name in figures]
    rows = []
    for key, row in _ROWS.items():
        values = [figures[name][key] for name in columns]
        if any(values):
            shown = [row.show(value) if value else "none" for value in values]
            gain = _gain(figures["stock"][key], figures["planned"][key], row.is_cost)
            rows.append((row.label, *shown, gain, row.basis))
    return table(("", *(titles[name] for name in columns), "over stock", "basis"), rows)


def _gain(stock: int | None, ours: int | None, is_cost: bool) -> str:
    if not stock or ours is None:
        return ""
    if abs(share := saved(stock, ours)) < NOTABLE:
        return "no gain"
    if share > 0:
        return f"{share:.0%} less"
    return f"{-share:.0%} more" if is_cost else f"{ours / stock:.1f} times"


def _limits(decision: dict[str, Any]) -> Iterator[str]:
    figures = decision["figures"]
    if figures.get("now") != figures["stock"]:
        yield "Stock is SGLang without the plugin, with the same changes where it can take them."
    yield "Modelled figures come from replaying the traffic, and computed ones from the settings."
    yield f"Tokens held are totals over all workers. Under {NOTABLE:.0%} either way is no gain."
    if any(group["is_estimated"] for group in decision["workers"]):
        yield "The GPU memory that the weights leave is an estimate."
    yield from decision["caveats"]
    if figures["planned"]["misrouted_tokens"]:
        yield (
            "Your router is taken to return each conversation to its prefill worker. A misrouted "
            "turn goes to another of that worker's DP ranks, or to another worker if it has none."
        )
    if figures["planned"]["restart_tokens"] == figures["stock"]["restart_tokens"] is not None:
        yield "A host tier outlives a restart only with the host-dir feature."


def _changes(plan: dict[str, Any]) -> Iterator[str]:
    decision, file = plan["decision"], line_of(plan["place"])[0]
    by_section: dict[str, list[dict[str, str]]] = {}
    for change in decision["changes"]:
        by_section.setdefault(change["section"], []).append(change)
    needed = f"Every worker needs SGLang {plan['sglang']} with this package installed."
    yield f"Changes: {needed} " + ("Then, in the file:" if by_section else "The file needs none.")
    for section, changes in by_section.items():
        yield one_line(f"  In {section}:")
        width = max(len(change["line"]) for change in changes)
        for change in changes:
            remark = change["reason"]
            if change["action"] == "remove":
                name, line = line_of(change["place"])
                remark = f"line {line}" if name == file else change["place"]
            yield one_line(f"    {change['action']:<6}  {change['line']:<{width}}  # {remark}")
    if decision["by_hand"]:
        yield "  These you must see to yourself:"
        yield from (_wrapped(need, "    - ") for need in decision["by_hand"])
    if decision["errors_left"]:
        yield "  These errors remain, for you to fix:"
        yield from (_wrapped(error, "    - ") for error in decision["errors_left"])
    yield one_line(f"  Check the result with: {decision['check_command']}")


def _features(decision: dict[str, Any]) -> Iterator[str]:
    groups, rows, off = decision["workers"], [], dict[str, list[str]]()
    for name, feature in features.FEATURES.items():
        roles = dict.fromkeys(_ROLES[g["role"]] for g in groups if name in g["features_on"])
        if roles:
            where = "both" if len(roles) > 1 else next(iter(roles))
            rows.append(f"  {name:<14} {where:<8} {_PURPOSES.get(name, feature.title)}")
            continue
        reasons = [group["features_off"][name] for group in groups]
        # On the role that a feature is not for, the reason is only that.
        telling = (r for r in reasons if r not in _OTHER_ROLE)
        off.setdefault(next(telling, reasons[0]), []).append(name)
    yield "Features that would be on:"
    yield from rows
    yield "Features that would be off:"
    for reason, names in off.items():
        yield _wrapped(f"{', '.join(names)}: {_in_full(reason)}", "  - ")


def _in_full(reason: str) -> str:
    if reason.startswith("for "):
        return f"only {'with' if reason[4:].startswith(('--', 'SGLANG_')) else 'for'} {reason[4:]}"
    return f"turned off by {reason}" if reason.startswith(("--", "SGLANG_")) else reason
