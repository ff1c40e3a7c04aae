"""`tests/pools/test_releases.py` runs this under each older release too."""

import argparse
from types import SimpleNamespace

import pytest
import sglang
from sglang.srt import runtime_context
from sglang.srt.server_args import ServerArgs

from sgl_dsv4_pools.device.ranks import this_rank
from sgl_dsv4_pools.plugin.start import _this_server

IS_OLDEST = sglang.__version__ == "0.5.21"
DP_ATTENTION = "--dp-size=4 --enable-dp-attention" if IS_OLDEST else "--attn-dp-size=4"


@pytest.mark.parametrize(("flags", "replicas"), [(DP_ATTENTION, 1), ("--dp-size=4", 4)])
def test_dp_ranks_are_counted_once(flags, replicas):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    words = parser.parse_args(f"--model-path=dummy --device=cpu --tp-size=4 {flags}".split())
    ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=0, gpu_id=0)
    runtime_context.publish(ServerArgs.from_cli_args(words), role="scheduler", ranks=ranks)
    world = SimpleNamespace(world_size=4, cpu_group=None)
    twins = SimpleNamespace(ranks=[0])
    with runtime_context.get_parallel().override(world_group=world, attn_tp_group=twins):
        assert (this_rank().replicas, _this_server().dp_size) == (replicas, 4)
