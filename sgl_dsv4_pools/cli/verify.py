"""`dsv4-pools verify`: does a serving fleet move the cache's bytes unchanged?"""

import argparse
import json
import os

from sgl_dsv4_pools.cli.output import Commands, add_command, one_line, progress, table
from sgl_dsv4_pools.geometry.files import whole_number
from sgl_dsv4_pools.verify.client import PROVED, Verifier
from sgl_dsv4_pools.verify.fleet import servers_behind

EXAMPLES = """examples:
  dsv4-pools verify http://router:8000
  dsv4-pools verify http://gateway --server http://prefill:30000 --server http://decode:30001
  DYN_SYSTEM_PORT=8081 dsv4-pools verify http://dynamo-frontend:8000

exit status: 0 if every path of every server was proved, 1 if one differs or was not reached.
"""


def add_parser(commands: Commands) -> None:
    summary = "send canary prompts through a serving fleet, and compare digests of their cache"
    parser = add_command(commands, "verify", summary, EXAMPLES)
    parser.add_argument("url", metavar="URL", help="SGLang's router, or Dynamo's frontend")
    parser.add_argument(
        "--server", action="append", metavar="URL", help="repeatable (default: the router's list)"
    )
    parser.add_argument("--api-key", help="default: $SGLANG_API_KEY")
    parser.add_argument("--rounds", default=20, help="the most to try (default: %(default)s)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    key = args.api_key or os.environ.get("SGLANG_API_KEY")
    rounds = whole_number(args.rounds, "--rounds", 1, 10_000)
    verifier = Verifier(args.url, args.server or servers_behind([args.url], key), key)
    verifier.run(rounds, progress)
    results, errors = verifier.results, verifier.errors
    proved = sum(result.outcome == PROVED for result in results)
    is_good = proved == len(results) and not errors
    if args.json:
        report = {"ok": is_good, "canaries": verifier.num_canaries, "errors": errors}
        print(json.dumps(report | {"paths": [result._asdict() for result in results]}, indent=2))
    else:
        rows = [
            (
                one_line(r.server),
                r.role,
                r.dp_rank,
                ",".join(map(str, r.tp_ranks)),
                r.path,
                f"{r.outcome} {r.detail}".strip(),
            )
            for r in results
        ]
        print(table(("server", "role", "DP rank", "TP ranks", "path", "outcome"), rows))
        verdict = f"{proved} of {len(results)} paths proved, by {verifier.num_canaries} canaries."
        print(*map(one_line, errors), f"{'OK' if is_good else 'FAILED'}: {verdict}", sep="\n")
    return int(not is_good)
