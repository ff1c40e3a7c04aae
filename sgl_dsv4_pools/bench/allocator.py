"""How few runs decode's prompts get, and what that costs the scheduler."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from sgl_dsv4_pools.bench.results import BenchReport, Case
from sgl_dsv4_pools.bench.transfer import REPLAY
from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, ceil_div
from sgl_dsv4_pools.planning.replay.traces import Turn
from sgl_dsv4_pools.testing.rigs.page_maps import count_runs
from sgl_dsv4_pools.testing.rigs.process_object import Peer, PeerSpec

POOL_PAGES = 8192


def measure_allocator(
    conversations: Sequence[Sequence[Turn]], device: str, folder: Path
) -> BenchReport:
    turns = [turn for row in itertools.zip_longest(*conversations) for turn in row if turn]
    requests = []
    for prompt_tokens, output_tokens, *_ in turns:
        prompt_pages = max(ceil_div(prompt_tokens, LOGICAL_PAGE_TOKENS), 1)
        all_pages = ceil_div(prompt_tokens + output_tokens, LOGICAL_PAGE_TOKENS)
        requests.append((prompt_pages, max(all_pages - prompt_pages, 0)))
    spec = PeerSpec("nixl", device, PRESETS["flash"], POOL_PAGES + 1, 0)
    with Peer("allocator", REPLAY, spec, folder) as replay:
        name = replay.call("device_name")
        stock, stock_ms, _ = replay.call("run", requests, False)
        ours, our_ms, sound = replay.call("run", requests, True)

    def tokens_a_run(prompts: list[list[int]]) -> float:
        return LOGICAL_PAGE_TOKENS * sum(map(len, prompts)) / sum(map(count_runs, prompts))

    def in_one_run(prompts: list[list[int]]) -> float:
        return 100 * sum(count_runs(pages) == 1 for pages in prompts) / len(prompts)

    cases = [
        Case("run-length", "tokens", tokens_a_run(stock), tokens_a_run(ours), sound),
        Case("prompts-in-one-run", "%", in_one_run(stock), in_one_run(ours), sound),
        Case("allocation-time", "ms", stock_ms, our_ms, sound),
    ]
    return BenchReport(name, cases)
