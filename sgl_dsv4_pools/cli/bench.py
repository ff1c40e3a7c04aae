"""`dsv4-pools bench`: this plugin beside stock SGLang, in one run."""

import argparse
import json
import shlex
from collections.abc import Callable
from pathlib import Path

from sgl_dsv4_pools.bench import serve, sharding, ttft
from sgl_dsv4_pools.bench.allocator import measure_allocator
from sgl_dsv4_pools.bench.decode import DEFAULT_PAGES, measure_bytes
from sgl_dsv4_pools.bench.host import BUDGETS_GB, CONCURRENCY, GROUPS, HostBench
from sgl_dsv4_pools.bench.host_moves import measure_moves
from sgl_dsv4_pools.bench.host_replay import DEFAULTS, RECIPES, TRACE
from sgl_dsv4_pools.bench.host_tails import measure_swa_pages, measure_tails
from sgl_dsv4_pools.bench.results import LOWER_IS_BETTER, BenchReport, Case
from sgl_dsv4_pools.bench.routing import DEFAULT_RANKS, measure_routing
from sgl_dsv4_pools.bench.trace_prompts import requests_of, shrink_factor
from sgl_dsv4_pools.bench.traffic import REQUESTS, TRAFFICS, made_up
from sgl_dsv4_pools.bench.transfer import CASES, CPU_CASES, Workload, measure_transfer
from sgl_dsv4_pools.cli.output import Commands, one_line, progress, table
from sgl_dsv4_pools.cli.workspace import MODEL_HELP, has_gpu, load_paged_model, workspace
from sgl_dsv4_pools.config.features import BACKENDS, MAPPED
from sgl_dsv4_pools.config.flags import DEFAULT_STAGING_MB, MAX_STAGING_MB
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import fraction, whole_number
from sgl_dsv4_pools.geometry.host_budget import MAX_SWA_FRACTION
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.planning.replay.traces import Turn, interleave, read_conversations
from sgl_dsv4_pools.testing.model import ServedModel
from sgl_dsv4_pools.testing.real.setup import Real
from sgl_dsv4_pools.testing.rigs.page_maps import aged_page_maps, read_page_maps
from sgl_dsv4_pools.testing.rigs.process_object import Peer, PeerSpec
from sgl_dsv4_pools.testing.weightless.setup import Weightless, write_model

_INDEXER_GROUPS = ("prefill", "verify", "configured-context")
_MOST_SERVED_CONVERSATIONS, _MOST_SERVED_REQUESTS = 64, 10_000
_SERVED_TOKENS = {"cpu": 4 << 10, "cuda": 256 << 10}  # of the longest prompt
_ANSWER_TOKENS = {"cpu": 8, "cuda": 16}  # at most, as the answers would take most of the time
_MOST_DP_RANKS = 16
_LEAST_MADE_UP_REQUESTS = max(map(len, TRAFFICS.values()))  # one for each phase
_HOST_REPLAY_GROUPS = ("hit-rate", "storage", "tails")
_HOST_GPU_GROUPS = ("copies", "exchange", "forward")


def add_parser(commands: Commands) -> None:
    summary = "measure this plugin beside stock SGLang"
    benches = commands.add_parser("bench", help=summary, description=summary).add_subparsers(
        required=True, metavar="BENCHMARK"
    )

    def add(
        name: str,
        measure: Callable[[argparse.Namespace], BenchReport],
        text: str,
        any_device: bool = True,
    ) -> argparse.ArgumentParser:
        parser = benches.add_parser(name, help=text, description=text)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        if any_device:
            default = "cuda" if has_gpu() else "cpu"
            parser.add_argument(
                "--device",
                choices=("cpu", "cuda"),
                default=default,
                help=f"default here: {default}",
            )
        parser.set_defaults(run=_run, measure=measure)
        return parser

    transfer = add("transfer", _transfer, "the KV transfer, through SGLang's real connectors")
    transfer.add_argument("--backend", choices=BACKENDS, help="default: both")
    transfer.add_argument("--maps", type=Path, metavar="FILE", help="page maps for the aged cases")
    transfer.add_argument(
        "--case", choices=CASES, action="append", help="run only this; repeatable"
    )
    transfer.add_argument("--model", default="flash", help=MODEL_HELP)
    transfer.add_argument("--layers", type=int, metavar="N", help="use the first N layers only")
    transfer.add_argument("--staging-mb", default=DEFAULT_STAGING_MB, metavar="MIB")
    transfer.add_argument("--rdma-device", metavar="NAME", help="write through this card's port 1")
    transfer.add_argument(
        "--custom-pool", action="store_true", help="take SGLang's path for Mooncake's custom pool"
    )
    first = add("ttft", _ttft, "what a pair of servers adds to the time to the first token")
    first.add_argument("--backend", choices=BACKENDS, help="default: both")
    first.add_argument(
        "--case", choices=ttft.CASES, action="append", help="run only this; repeatable"
    )
    first.add_argument("--model", default="flash", help=MODEL_HELP)
    first.add_argument("--layers", type=int, metavar="N", help="use the first N layers only")
    first.add_argument(
        "--rounds", default=ttft.DEFAULT_ROUNDS, help=f"at most (default: {ttft.DEFAULT_ROUNDS})"
    )
    served = add("serve", _serve, "recorded conversations through a stock pair and ours")
    served.add_argument("--trace", type=Path, required=True, help="the conversations")
    served.add_argument("--backend", choices=BACKENDS, help="default: both")
    served.add_argument("--model", default="flash", help=MODEL_HELP)
    served.add_argument("--layers", type=int, metavar="N", help="use the first N layers only")
    served.add_argument("--concurrency", default=8, help="live conversations (default: 8)")
    served.add_argument(
        "--case", choices=serve.CASES, action="append", help="run only this; repeatable"
    )
    served.add_argument("--requests", default=100, help="of each case (default: 100)")
    served.add_argument(
        "--warm-up", metavar="N", help="untimed first requests (default: two a conversation)"
    )
    served.add_argument(
        "--decode-cache", action="store_true", help="turn on decode's prefix cache in our pair"
    )
    served.add_argument(
        "--prefill-args",
        type=shlex.split,
        default=[],
        metavar="WORDS",
        help="compare the plugin with these flags on prefill to the plugin without them",
    )
    for parser in (transfer, first, served):
        parser.add_argument(
            "--no-mapped", action="store_true", help="use the transport alone, as over RDMA"
        )
    allocator = add("allocator", _allocator, "decode's page allocation on recorded conversations")
    allocator.add_argument(
        "--trace", type=Path, required=True, help="a JSON trace, or a folder or tar of them"
    )
    host = add("host", _host, "the host tier: capacity, hit rate, and copies on a GPU")
    host.add_argument(
        "--case",
        choices=(*GROUPS, "storage", "tails", "forward", "moves"),
        action="append",
        help="run only this; repeatable",
    )
    host.add_argument("--model", default="flash", help=MODEL_HELP)
    host.add_argument("--trace", type=Path, help="conversations for hit-rate, storage and tails")
    host.add_argument(
        "--traffic", choices=TRAFFICS, action="append", help="made-up conversations; repeatable"
    )
    host.add_argument("--requests", default=REQUESTS, help=f"of a --traffic (default: {REQUESTS})")
    host.add_argument(
        "--recipe", action="store_true", help="replay at the public agentic recipes' settings"
    )
    host.add_argument("--splits", action="store_true", help="also find the best fixed split")
    host.add_argument("--concurrency", default=CONCURRENCY, help=f"default: {CONCURRENCY}")
    host.add_argument(
        "--host-gb",
        action="append",
        help=f"for hit-rate and tails; repeatable (default: {BUDGETS_GB})",
    )
    host.add_argument("--window-fraction", help="as --dsv4-pools-host-window-fraction")
    decode = add("decode", _decode, "decode's own cache, and retraction to host")
    decode.add_argument(
        "--case", choices=("bytes", "waits"), action="append", help="run only this; repeatable"
    )
    decode.add_argument("--trace", type=Path, help="conversations for bytes")
    decode.add_argument(
        "--layers", type=int, metavar="N", help="for waits: the first N layers only"
    )
    decode.add_argument("--model", default="flash", help=MODEL_HELP)
    decode.add_argument("--concurrency", default=CONCURRENCY, help=f"default: {CONCURRENCY}")
    decode.add_argument(
        "--pages", default=DEFAULT_PAGES, help=f"a rank's (default: {DEFAULT_PAGES})"
    )
    routing = add("routing", _routing, "what prefill's DP ranks compute, by routing", False)
    routing.add_argument("--trace", type=Path, required=True, help="the conversations")
    routing.add_argument("--concurrency", default=CONCURRENCY, help=f"default: {CONCURRENCY}")
    routing.add_argument("--ranks", default=DEFAULT_RANKS, help=f"default: {DEFAULT_RANKS}")
    indexer = add("indexer", _indexer, "the bounded indexer and fused verify (GPU)", False)
    indexer.add_argument(
        "--case", choices=_INDEXER_GROUPS, action="append", help="run only this; repeatable"
    )
    shards = add("sharding", _sharding, "c4 records split over ranks, beside replicated pools")
    shards.add_argument(
        "--case", choices=sharding.GROUPS, action="append", help="run only this; repeatable"
    )
    pack = add("pack", _pack, "the gather kernel, and its effect on a matmul (GPU)", False)
    pack.add_argument("--model", default="flash", help=MODEL_HELP)


def _run(args: argparse.Namespace) -> int:
    report: BenchReport = args.measure(args)
    if args.json:
        cases = [case._asdict() for case in report.cases]
        print(json.dumps({"device": report.device, "cases": cases}, indent=2))
    else:
        header = [f"on {report.device}", "unit", "baseline", "ours", "gain", "verified"]
        rows = [list(_row(case)) for case in report.cases]
        if any(case.difference for case in report.cases):
            header.append("ours less baseline, at 95%")
            for row, case in zip(rows, report.cases, strict=True):
                row.append(_difference(case))
        print(table(header, rows))
    return int(any(case.verified is False for case in report.cases))


def _row(case: Case) -> tuple[str, ...]:
    absent = "-" if case.verified is None else "failed"  # a model has no baseline to run
    baseline, gain = absent if case.baseline is None else _figure(case.baseline), ""
    if case.baseline is not None and min(case.baseline, case.ours) > 0:
        ratio = case.baseline / case.ours
        gain = f"{ratio if case.unit in LOWER_IS_BETTER else 1 / ratio:.2f}x"
    verified = {True: "yes", False: "NO", None: "-"}[case.verified]
    return case.name, case.unit, baseline, _figure(case.ours), gain, verified


def _difference(case: Case) -> str:
    return "{:+,.2f} to {:+,.2f}".format(*case.difference) if case.difference else ""


def _figure(value: float) -> str:
    return f"{value:,.2f}" if abs(value) >= 1 else f"{value:.4f}"


def _transfer(args: argparse.Namespace) -> BenchReport:
    if args.custom_pool and args.backend != "mooncake":
        raise ConfigError("--custom-pool is Mooncake's. Add --backend mooncake.")
    backends = [args.backend] if args.backend else BACKENDS
    load = Workload(
        shape=load_paged_model(args.model, args.layers),
        device=args.device,
        maps=read_page_maps(args.maps) if args.maps else aged_page_maps(),
        cases=args.case or (CASES if args.device == "cuda" else CPU_CASES),
        staging_mb=whole_number(args.staging_mb, "--staging-mb", 0, MAX_STAGING_MB),
        rdma_device=args.rdma_device,
        mapped=not args.no_mapped,
        custom_pool=args.custom_pool,
    )
    with workspace(backends, args.device, True, args.rdma_device) as folder:
        return measure_transfer(backends, load, folder, progress)


def _ttft(args: argparse.Namespace) -> BenchReport:
    backends = [args.backend] if args.backend else BACKENDS
    shape = load_paged_model(args.model, args.layers)
    rounds = whole_number(args.rounds, "--rounds", 1, 10_000)
    words = [f"--dsv4-pools-disable={MAPPED}"] if args.no_mapped else []
    with workspace(backends, args.device, needs_full_release=True) as folder:
        test_model, tokens = _test_model(shape, args.device, folder)
        setup = ttft.Setup(
            test_model, tokens, args.case or ttft.CASES, rounds, words, folder, progress
        )
        return BenchReport(args.device, ttft.measure_ttft(backends, setup))


def _serve(args: argparse.Namespace) -> BenchReport:
    backends = [args.backend] if args.backend else BACKENDS
    shape = load_paged_model(args.model, args.layers)
    conversations = whole_number(args.concurrency, "--concurrency", 1, _MOST_SERVED_CONVERSATIONS)
    num_requests = whole_number(args.requests, "--requests", 1, _MOST_SERVED_REQUESTS)
    warm_up = 2 * conversations if args.warm_up is None else args.warm_up
    warm_up = whole_number(warm_up, "--warm-up", 0, _MOST_SERVED_REQUESTS)
    names = [name for name in serve.CASES if name in (args.case or serve.CASES)]
    turns = [turn for turn in _turns(args) if turn.prompt_tokens]
    turns = turns[: warm_up + len(names) * num_requests]
    most_tokens = _SERVED_TOKENS[args.device]
    if (shrink := shrink_factor(turns, most_tokens)) > 1:
        progress(f"Dividing every prompt's length by {shrink}, to fit {most_tokens:,} tokens")
    requests = requests_of(turns, shrink, _ANSWER_TOKENS[args.device])
    schedule = serve.Schedule.of(requests, warm_up, names)
    words = [f"--dsv4-pools-disable={MAPPED}"] if args.no_mapped else []
    with workspace(backends, args.device, needs_full_release=True) as folder:
        test_model, _ = _test_model(shape, args.device, folder)
        deployment = serve.Deployment(
            test_model, requests, conversations, words, args.decode_cache, args.prefill_args
        )
        return BenchReport(
            args.device, serve.measure_serving(backends, deployment, schedule, folder, progress)
        )


def _allocator(args: argparse.Namespace) -> BenchReport:
    conversations = read_conversations(args.trace, lengths_only=True)
    with workspace([], args.device, needs_full_release=True) as folder:
        progress(f"Replaying {sum(map(len, conversations)):,} requests, twice")
        return measure_allocator(conversations, args.device, folder)


def _host(args: argparse.Namespace) -> BenchReport:
    lacking: dict[str, str] = {}  # by group
    if not (args.trace or args.traffic):
        lacking |= dict.fromkeys(_HOST_REPLAY_GROUPS, "--trace or --traffic")
    if args.device == "cpu":
        lacking |= dict.fromkeys(_HOST_GPU_GROUPS, "a GPU")
    groups = args.case or [group for group in GROUPS if group not in lacking]
    for group, needed in lacking.items():
        if group in groups:
            raise ConfigError(f"--case {group} needs {needed}")
        if not args.case and group in GROUPS:
            progress(f"Leaving out {group}, which needs {needed}")
    shape, share = load_paged_model(args.model), args.window_fraction
    share = share and fraction(share, "--window-fraction", MAX_SWA_FRACTION)
    budgets = [whole_number(gb, "--host-gb", 1, 1024) for gb in args.host_gb or BUDGETS_GB]
    if args.recipe and (args.host_gb or args.splits) and groups != ["tails"]:
        raise ConfigError(
            "--recipe sizes the tier by --hicache-ratio. Drop --host-gb and --splits."
        )
    replays = any(group in _HOST_REPLAY_GROUPS for group in groups)
    traffic = {TRACE: _turns(args)} if args.trace and replays else {}
    requests = whole_number(args.requests, "--requests", _LEAST_MADE_UP_REQUESTS, 1 << 20)
    traffic |= {name: made_up(name, requests) for name in args.traffic or () if replays}
    needs_gpu = any(group in _HOST_GPU_GROUPS for group in groups)
    with workspace([], "cuda" if needs_gpu else "cpu", needs_full_release=True) as folder:
        bench = HostBench(shape, folder, progress, share)
        cases = bench.tokens_per_gb() if "tokens-per-gb" in groups else []
        if "hit-rate" in groups and args.recipe:
            cases += bench.recipe_hit_rate(traffic)
        elif "hit-rate" in groups:
            cases += bench.hit_rate(traffic, budgets, args.splits)
        if "storage" in groups:  # it writes several GB of files, so only when asked for
            cases += bench.storage(traffic, args.recipe)
        if "tails" in groups:  # it is of another model, so only when asked for
            settings = RECIPES if args.recipe else DEFAULTS
            cases += [measure_swa_pages(folder)]
            cases += measure_tails(traffic, budgets, settings, folder, progress)
        device, copies = bench.copies() if "copies" in groups else ("cpu", [])
        device, shares = bench.exchange() if "exchange" in groups else (device, [])
        if "forward" in groups:  # it starts the real model, so only when asked for
            from sgl_dsv4_pools.bench.host_forward import measure_forward

            device = "cuda"
            shares += measure_forward(*_test_model(shape, device, folder), folder, progress)
        if "moves" in groups:  # and so does this, or on a CPU the weightless one
            device = args.device
            shares += measure_moves(*_test_model(shape, device, folder), folder, progress)
    return BenchReport(device, cases + copies + shares)


def _decode(args: argparse.Namespace) -> BenchReport:
    can_run = {"bytes": bool(args.trace), "waits": args.device == "cuda"}
    groups = args.case or [group for group, is_possible in can_run.items() if is_possible]
    if not groups or ("bytes" in groups and not args.trace):
        raise ConfigError("--case bytes needs --trace. Give that, or --case waits.")
    cases, turns = [], _turns(args) if "bytes" in groups else []
    longest = max((turn.pages + 1 for turn in turns), default=1)
    pages = whole_number(args.pages, "--pages (a prompt must fit)", longest, 1 << 18)
    device = args.device if "waits" in groups else "cpu"
    with workspace(
        ["nixl"] if "waits" in groups else [], device, needs_full_release=True
    ) as folder:
        if turns:
            cases += measure_bytes(load_paged_model(args.model), turns, pages, folder, progress)
        if "waits" in groups:
            from sgl_dsv4_pools.bench.decode_servers import measure_waits

            shape = load_paged_model(args.model, args.layers)
            cases += measure_waits(*_test_model(shape, device, folder), folder, progress)
    return BenchReport(device, cases)


def _routing(args: argparse.Namespace) -> BenchReport:
    num_ranks, turns = whole_number(args.ranks, "--ranks", 2, _MOST_DP_RANKS), _turns(args)
    with workspace([], "cpu", needs_full_release=True) as folder:
        return BenchReport("cpu", measure_routing(turns, num_ranks, folder, progress))


def _test_model(shape: ModelShape, device: str, folder: Path) -> tuple[ServedModel, int]:
    """The real model and prompts of 128k tokens, or on a CPU the weightless one and 4k."""
    if device == "cpu":
        write_model(folder / "model", shape)
        return Weightless(), 4 << 10
    from sgl_dsv4_pools.testing.real.checkpoint import write_checkpoint

    write_checkpoint(folder / "model", shape)
    return Real(folder / "model"), 128 << 10


def _turns(args: argparse.Namespace) -> list[Turn]:
    concurrency = whole_number(args.concurrency, "--concurrency", 1, 1 << 20)
    notes: list[str] = []
    turns = interleave(read_conversations(args.trace, notes=notes), concurrency)
    for note in notes:
        progress(one_line(note))
    if not any(turn.prompt_tokens for turn in turns):
        raise ConfigError("the trace's prompts are all empty")
    return turns


def _indexer(args: argparse.Namespace) -> BenchReport:
    spec = PeerSpec("nixl", "cuda", load_paged_model("flash"), 0, 0)
    with (
        workspace(["deep_gemm"], "cuda", needs_full_release=True) as folder,
        Peer("indexer", "sgl_dsv4_pools.bench.indexer:IndexerBench", spec, folder) as bench,
    ):
        cases = []
        for group in args.case or _INDEXER_GROUPS:
            progress(f"Measuring {group}; the first run also builds SGLang's kernels")
            cases += bench.call("run", group)
        return BenchReport(bench.call("device_name"), cases)


def _sharding(args: argparse.Namespace) -> BenchReport:
    with workspace([], args.device, needs_full_release=True) as folder:
        groups = args.case or sharding.GROUPS
        return sharding.measure_sharding(groups, args.device, folder, progress)


def _pack(args: argparse.Namespace) -> BenchReport:
    spec = PeerSpec("nixl", "cuda", load_paged_model(args.model), 4096, 0)
    with workspace([], "cuda") as folder:
        progress("Packing, alone and beside a matmul")
        with Peer("pack", "sgl_dsv4_pools.bench.pack:PackBench", spec, folder) as bench:
            return bench.call("run")
