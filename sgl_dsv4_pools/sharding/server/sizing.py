"""SGLang's sizing of the pools, for a rank that holds one shard."""

from typing import Any

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.model_executor.pool_configurator import DSV4PoolConfigurator
from sglang.srt.runtime_context import get_disagg, get_parallel, get_schedule, get_spec

from sgl_dsv4_pools.compat.api_check import StartupError
from sgl_dsv4_pools.geometry.sharding import MAP_BYTES_A_TOKEN, ExchangeSizes


class ShardedPoolConfigurator(DSV4PoolConfigurator):
    def __init__(self, kvc: Any, **options: object) -> None:
        self._exchange_bytes = exchange_sizes(kvc.model_config).size_bytes
        super().__init__(kvc, **options)

    def _compressed_bytes_per_full_token(self, ratio: int) -> float:
        shards = get_parallel().attn_tp_size if ratio == 4 else 1
        return super()._compressed_bytes_per_full_token(ratio) / shards

    def _get_bytes_per_full_token(self) -> float:
        return super()._get_bytes_per_full_token() + MAP_BYTES_A_TOKEN

    def calculate_pool_sizes(self, available_bytes: int, page_size: int) -> object:
        if available_bytes <= self._exchange_bytes:
            raise StartupError(
                f"dsv4-pools: the shards' exchange takes {self._exchange_bytes >> 20} MiB, and "
                f"only {available_bytes >> 20} MiB are left for the KV cache. Lower "
                "--max-running-requests or --context-length, or raise --mem-fraction-static."
            )
        return super().calculate_pool_sizes(available_bytes - self._exchange_bytes, page_size)


def exchange_sizes(model_config: ModelConfig) -> ExchangeSizes:
    role, schedule, spec = get_disagg().disaggregation_mode, get_schedule(), get_spec()
    requests = max(schedule.max_running_requests // get_parallel().attn_dp_size, 1)
    draft_tokens = spec.speculative_num_draft_tokens if spec.speculative_algorithm else None
    chunk_tokens = schedule.chunked_prefill_size or 0
    return ExchangeSizes.of(
        world=get_parallel().attn_tp_size,
        requests=requests,
        draft_tokens=draft_tokens or 0,
        k=model_config.hf_config.index_topk,
        context=model_config.context_len,
        chunk=None if role == "decode" else chunk_tokens,
    )
