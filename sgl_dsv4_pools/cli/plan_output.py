"""A plan as text, and its hit rates as a plot."""

import importlib.util
import shlex
from pathlib import Path
from typing import Any

from sgl_dsv4_pools.cli.output import one_line, table
from sgl_dsv4_pools.cli.plan_decision import decision_sections
from sgl_dsv4_pools.config.quantities import show_bytes
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS
from sgl_dsv4_pools.launchfiles.command import DYNAMO, SGLANG
from sgl_dsv4_pools.planning.replay.curve import KNEE_POINTS, Curve

_LAUNCHERS = {SGLANG: "python -m sglang.launch_server", DYNAMO: "python -m dynamo.sglang"}
_PLOT_FORMATS = (".png", ".svg", ".pdf")


def print_plan(plan: dict[str, Any]) -> None:
    sections = decision_sections(plan) if "decision" in plan else []
    if "pools" in plan:
        sections += [_pools(plan), _capacity(plan), _summary(plan)]
    if "decode_cache" in plan:
        sections.append(_saving(plan["decode_cache"]))
    elif "trace" in plan:
        sections.append(_hit_rates(plan["trace"]))
    if plan["notes"]:
        sections.append("\n".join(map(one_line, plan["notes"])))
    if plan["problems"]:
        sections += [f"Does not fit: {problem}" for problem in plan["problems"]]
    else:
        sections.append(_command(plan))
    print("\n\n".join(sections))


def _command(plan: dict[str, Any]) -> str:
    variables = [f"{name}={shlex.quote(text)}" for name, text in plan["environment"].items()]
    words, said = [*variables, _LAUNCHERS[plan["launcher"]], plan["flags"]], []
    if "decision" in plan:
        said.append("To start this one server by hand, and not from the file:")
    flags = {word.partition("=")[0] for word in shlex.split(plan["flags"])}
    if plan["nodes"] > 1 and not flags & {"--dist-init-addr", "--nccl-init-addr"}:
        words.append('--dist-init-addr "${DIST_INIT_ADDR:?}"')
        said.append("Set DIST_INIT_ADDR to the first node's HOST:PORT.")
    if plan["nodes"] > 1 and "--node-rank" not in flags:
        words.append('--node-rank "${NODE_RANK:?}"')
        said.append(f"Run it on each node, with NODE_RANK from 0 to {plan['nodes'] - 1}.")
    return "\n".join([*said, one_line(" ".join(words))])


def _pools(plan: dict[str, Any]) -> str:
    def row(pool: dict[str, Any]) -> tuple[object, ...]:
        size = pool["entries"] * pool["entry_page_bytes"]
        a_token = f"{size / LOGICAL_PAGE_TOKENS:,.1f}" if pool["per"] == "page" else ""
        held = f"{pool['pages']:,} {pool['per']}s"
        return (
            pool["name"],
            pool["entries"],
            a_token,
            size,
            held,
            show_bytes(pool["allocated_bytes"]),
        )

    header = ("pool", "entries", "B a token", "B a page", "an entry holds", "on GPU")
    return table(header, [row(pool) for pool in plan["pools"]])


def _capacity(plan: dict[str, Any]) -> str:
    rows: list[tuple[object, ...]]
    rows = [("tokens on GPU", plan["stock_device_tokens"], plan["device_tokens"])]
    if plan["host_tokens"]:
        size = f"{plan['host_gb_per_rank']:g} GB a rank"
        rows.append((f"tokens on host, in {size}", plan["stock_host_tokens"], plan["host_tokens"]))
        rows.append(("windows on host", plan["stock_host_windows"], plan["host_windows"]))
    rows.append(
        ("GPU staging", *(show_bytes(plan[f"{s}gpu_staging_bytes"]) for s in ("stock_", "")))
    )
    title = f"for each of {plan['dp_groups']} DP groups" if plan["dp_groups"] > 1 else ""
    return table((title, "stock", "ours"), rows)


def _summary(plan: dict[str, Any]) -> str:
    staging = ", ".join(f"{name} {show_bytes(n)}" for name, n in plan["gpu_staging"].items())
    lines = [
        f"KV: {plan['kv_entries']} entries, {plan['page_bytes']:,} B a page, "
        f"{plan['token_bytes']:,.1f} B a token. "
        f"The pools take {show_bytes(plan['device_bytes'])} a GPU.",
        f"Staging: {staging or 'none'}; the headroom is {show_bytes(plan['gpu_headroom_bytes'])}.",
    ]
    workers = plan["decision"]["workers"] if "decision" in plan else ()
    if not workers or any(group["role"] != "null" for group in workers):
        lines.append(
            f"Handoff: {show_bytes(plan['handoff_bytes'])} to each decode rank, for "
            f"{plan['handoff_tokens']:,} tokens."
        )
    if "gpu" in plan:
        lines.append(
            f"Estimate: weights take {show_bytes(plan['estimated_weight_bytes'])} of each "
            f"{plan['gpu']}, and leave {show_bytes(plan['estimated_kv_bytes'])} for the cache. "
            f"The experts count as {plan['expert_format']}."
        )
    if size := plan.get("host_table_bytes"):
        lines.append(f"The n-gram tables take {show_bytes(size)} of host memory, beside any tier.")
    if plan["host_tokens"]:
        copies = "a rank" if plan["host_sharers"] == 1 else f"for {plan['host_sharers']} ranks"
        lines.append(f"Host: {show_bytes(plan['host_bytes_per_node'])} a node, one copy {copies}.")
    if plan["host_is_one_pool"]:
        lines.append(
            "Pages and windows share it, so shorter prompts get more windows and fewer tokens."
        )
    if plan["host_windows"] and plan["host_window_bytes"] < plan["stock_host_window_bytes"]:
        ours, stock = (show_bytes(plan[f"{side}host_window_bytes"]) for side in ("", "stock_"))
        lines.append(f"A window takes {ours} on the host, and {stock} on stock.")
    if size := plan["retraction_host_bytes"]:
        lines.append(f"Retracted requests: up to {show_bytes(size)} of host memory a TP group.")
    return "\n".join(lines)


def _saving(saving: dict[str, Any]) -> str:
    return (
        f"With --disaggregation-decode-enable-radix-cache, the trace sends decode "
        f"{show_bytes(saving['sent_bytes'])} in place of {show_bytes(saving['whole_bytes'])}: "
        f"{saving['saved_percent']:.1f}% less. The busiest DP rank gets "
        f"{saving['busiest_rank']:.2f} times the mean."
    )


def _hit_rates(trace: dict[str, Any]) -> str:
    rows = [
        (
            f"{row['host_gb']:,}" + (" (knee)" if row["host_gb"] == trace["knee_gb"] else ""),
            *(f"{row[f'{side}hit_percent']:.1f}%" for side in ("stock_", "")),
            *(row[f"{side}recomputed_tokens"] for side in ("stock_", "")),
        )
        for row in trace["curve"]
    ]
    pace = f"{trace['concurrency']:,} conversations at a time"
    header = ("host GB a rank", "hits, stock", "ours", "tokens recomputed, stock", "ours")
    return (
        f"{trace['requests']:,} requests of {trace['prompt_tokens']:,} prompt tokens, "
        f"{pace if trace['concurrency'] > 1 else 'in recorded order'}:\n{table(header, rows)}\n"
        f"No size gives over {trace['best_hit_percent']:.1f}%. The knee, {KNEE_POINTS:g} point "
        f"below that, is at {trace['knee_gb']:,} GB a rank; "
        f"stock's is at {trace['stock_knee_gb']:,}."
    )


def require_plottable(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise ConfigError(
            f"--plot writes {', '.join(_PLOT_FORMATS)} files, not {one_line(path.name)}"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib. Run: pip install matplotlib")


def draw_curve(curve: Curve, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, sizes = figure.subplots(), [row.host_gb for row in curve.curve]
    for label, colour, rates, knee in (
        ("stock", "#9aa0a6", [row.stock_hit_percent for row in curve.curve], curve.stock_knee_gb),
        ("sgl-dsv4-pools", "#1a73e8", [row.hit_percent for row in curve.curve], curve.knee_gb),
    ):
        axes.plot(sizes, rates, "o-", color=colour, label=f"{label} (knee: {knee:,} GB)")
        axes.axvline(knee, color=colour, linestyle=":")
    axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    ticks = [size for size in sizes if size & (size - 1) == 0]
    axes.set_xticks(ticks, [f"{size:,}" for size in ticks])
    title = f"{curve.requests:,} requests, {curve.concurrency:,} conversations at a time"
    axes.set(title=title, xlabel="host GB a rank", ylabel="prompt tokens from the cache, %")
    axes.set_xlim(-0.2, sizes[-1] * 1.2)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    try:
        figure.savefig(path, dpi=100)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}. Check the path.") from None
