"""SGLang's sizing of the pools, for a rank that holds one shard."""

from typing import Any

from sglang.srt.model_executor.pool_configurator import DSV4PoolConfigurator
from sglang.srt.runtime_context import get_disagg, get_parallel, get_schedule, get_spec

from sgl_dsv4_pools.compat.api_check import StartupError
from sgl_dsv4_pools.geometry.sharding import MAP_BYTES_A_TOKEN, ExchangeSizes


class ShardedPoolConfigurator(DSV4PoolConfigurator):
    def __init__(self, kvc: Any, **options: Any) -> None:
        self._exchange_bytes = exchange_sizes(kvc.model_config).size_bytes
        super().__init__(kvc, **options)

    def _compressed_bytes_per_full_token(self, ratio: int) -> float:
        shards = get_parallel().attn_tp_size if ratio == 4 else 1
        return super()._compressed_bytes_per_full_token(ratio) / shards

    def _get_bytes_per_full_token(self) -> float:
        return super()._get_bytes_per_full_token() + MAP_BYTES_A_TOKEN

    def calculate_pool_sizes(self, available_bytes: int, page_size: int) -> Any:
        if available_bytes <= self._exchange_bytes:
            raise StartupError(
                f"dsv4-pools: the shards' exchange takes {self._exchange_bytes >> 20} MiB, and "
                f"only {available_bytes >> 20} MiB are left for the KV cache. Lower "
                "--max-running-requests or --context-length, or raise --mem-fraction-static."
            )
        return super().calculate_pool_sizes(available_bytes - self._exchange_bytes, page_size)


def exchange_sizes(model_config: Any) -> ExchangeSizes:
    role, schedule, spec = get_disagg().disaggregation_mode, get_schedule(), get_spec()
    requests = max(schedule.max_running_requests // get_parallel().attn_dp_size, 1)
    return ExchangeSizes.of(
        get_parallel().attn_tp_size,
        requests,
        (spec.speculative_algorithm and spec.speculative_num_draft_tokens) or 0,
        model_config.hf_config.index_topk,
        model_config.context_len,
        None if role == "decode" else schedule.chunked_prefill_size or 0,
    )
