"""`tests/pools/test_releases.py` runs this under each older release too."""

import argparse
from types import SimpleNamespace

import pytest
import sglang
from sglang.srt import runtime_context
from sglang.srt.mem_cache.storage.mooncake_store.mooncake_store import MooncakeStoreConfig
from sglang.srt.server_args import ServerArgs

from sgl_dsv4_pools.compat.api_check import require_api
from sgl_dsv4_pools.compat.model import MODEL_RUNNER
from sgl_dsv4_pools.compat.server import READY_ROUTE
from sgl_dsv4_pools.config.features import FEATURES
from sgl_dsv4_pools.config.releases import is_at_least
from sgl_dsv4_pools.device.ranks import this_rank
from sgl_dsv4_pools.hicache.storage.markers import MooncakeMarker, marker_of
from sgl_dsv4_pools.plugin.start import this_server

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
    attn_tp = SimpleNamespace(ranks=[0])
    with runtime_context.get_parallel().override(world_group=world, attn_tp_group=attn_tp):
        assert (this_rank().replicas, this_server().dp_size) == (replicas, 4)


def test_every_feature_of_this_release_finds_the_names_that_it_uses():
    release = sglang.__version__
    features = [name for name, feature in FEATURES.items() if is_at_least(release, feature.since)]
    require_api([*features, MODEL_RUNNER, READY_ROUTE], release)


def test_mooncake_keeps_the_stores_owner_in_an_object():
    """Before 1.0, its config has no `local_buffer_size`."""
    config = MooncakeStoreConfig.load_from_extra_config({"master_server_address": "127.0.0.1:1"})
    backend = SimpleNamespace(
        store=None,
        config=config,
        config_prefix=None,
        mla_suffix="",
        _replicate_config_cls=SimpleNamespace,
    )
    controller = SimpleNamespace(storage_backend=backend, storage_backend_type="mooncake")
    assert isinstance(marker_of(controller, "tokens"), MooncakeMarker)
