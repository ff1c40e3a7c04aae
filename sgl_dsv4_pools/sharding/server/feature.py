"""Sharded KV, as a feature of a scheduler."""

from collections.abc import Iterator

from sglang.srt.runtime_context import get_parallel

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.feature import Context, Feature, stop_server
from sgl_dsv4_pools.compat.sharding import ShardingScheduler
from sgl_dsv4_pools.config.features import SHARD
from sgl_dsv4_pools.geometry.sharding import PageShard
from sgl_dsv4_pools.sharding.server.pool import PageShardPool
from sgl_dsv4_pools.sharding.server.sender import as_shard_sender
from sgl_dsv4_pools.sharding.server.server import SplitServer


class Sharding(Feature):
    """It is made whenever its flag is given, so that it can refuse a server that it is off for."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        shard = PageShard(get_parallel().attn_tp_rank, get_parallel().attn_tp_size)
        self._server = SplitServer(
            context.settings, shard, lambda: context.scheduler.model_config, stop_server
        )
        context.pool_class = PageShardPool.of(shard, self._server.peers_of)
        context.least_of_ranks = self._server.least_of_ranks
        if shard.world > 1 and "prefill" in context.server.roles:
            context.adapt_manager = lambda manager: as_shard_sender(manager, shard)

    def hooks(self) -> Iterator[Hook]:
        yield ShardingScheduler.init_model_config, "AFTER", self._server.refuse
        if SHARD not in self.context.off:
            yield from self._server.hooks()

    def start(self) -> None:
        self._server.started()
