"""The planner on made-up links, against the better of always and never gathering."""

import random
from typing import NamedTuple

import numpy as np
import pytest

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.pd.transfer.costs import LinkCosts, Work
from sgl_dsv4_pools.pd.transfer.plan import CostModel, PagePairs, WritePlan, runs_of
from sgl_dsv4_pools.testing.rigs.page_maps import in_runs

SIZES = [entry.page_bytes for entry in Layout.from_config("flash").kv_entries]
GUESSES = {"gathering": CostModel(5, 150, 2), "zero-copy": CostModel(1, 200, 150, 400)}


class MadeUp(NamedTuple):
    write_us: float
    gb_per_s: float
    pack_us_per_mb: float
    posts_beside_the_wire: bool

    def us(self, work):
        parts = work.writes * self.write_us, work.mb * 1e3 / self.gb_per_s
        moving = max(parts) if self.posts_beside_the_wire else sum(parts)
        return 100 + moving + work.gathers * 150 + work.packed_mb * self.pack_us_per_mb


LINKS = {
    "cuda-ipc": MadeUp(10, 1000, 2, False),
    "rdma-400g": MadeUp(0.5, 50, 1, True),
    "rdma-400g-slow-posts": MadeUp(3, 50, 1, True),
    "rdma-400g-crowded-gpu": MadeUp(0.5, 50, 30, True),
    "tcp": MadeUp(30, 2, 2, False),
    "shared-memory": MadeUp(0.3, 4, 150, False),
    "gil-for-each-batch": MadeUp(10, 1000, 300, False),
}


def traffic(rng, count):
    for _ in range(count):
        pages = rng.choice((8, 40, 300, 600, 900))
        runs = max(pages // rng.choice((1, 3, 5, 30)), 2), rng.choice((1, 1, 2, 6))
        yield runs_of(PagePairs(*(in_runs(pages, n, 8192, rng) for n in runs)))


def serve(costs, link, rng, count=300):
    """The time that it took, and that of the best fixed choice."""
    ours, fixed = 0, np.zeros(2)
    for number, runs in enumerate(traffic(rng, count)):
        choice = costs.choose(runs, SIZES)
        ours += (us := link.us(Work.of(choice.plan, SIZES)))
        stall_us = 200_000 * (rng.random() < 0.02)
        costs.observe(choice, us * rng.lognormvariate(0, 0.15) + stall_us)
        if number % 4 == 0:
            costs.refit()
        sides = ((runs, []), ([], runs))
        fixed += [link.us(Work.of(WritePlan(*both, 0), SIZES)) for both in sides]
    return ours, fixed.min()


@pytest.mark.parametrize("guess", GUESSES)
@pytest.mark.parametrize("link", LINKS)
def test_it_comes_within_5_percent_of_the_best_fixed_choice(link, guess):
    costs, rng = LinkCosts(GUESSES[guess]), random.Random(0)
    serve(costs, LINKS[link], rng, 40)
    ours, best = serve(costs, LINKS[link], rng)
    assert ours < 1.05 * best


def test_a_fixed_guess_does_not():
    costs = LinkCosts(GUESSES["gathering"])
    costs.observe = lambda *_: None
    ours, best = serve(costs, LINKS["rdma-400g-crowded-gpu"], random.Random(0))
    assert ours > 1.5 * best


def test_it_learns_what_a_write_and_a_byte_cost_and_follows_a_change():
    costs, rng = LinkCosts(GUESSES["gathering"]), random.Random(0)
    for link in (LINKS["tcp"], MadeUp(4, 10, 2, False)):
        serve(costs, link, rng)
        assert costs.model.write_us == pytest.approx(link.write_us, rel=0.35)
        assert costs.model.wire_us_per_mb == pytest.approx(1e3 / link.gb_per_s, rel=0.25)
