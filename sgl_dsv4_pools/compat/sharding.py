"""What a server that shards its KV assumes, beyond what the indexer does."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from sgl_dsv4_pools.compat.api_check import describes
from sgl_dsv4_pools.compat.attention import DeepseekV4AttnBackend
from sgl_dsv4_pools.config.features import SHARD

_BACKEND = "srt.layers.attention.deepseek_v4_backend"


@describes("srt.managers.scheduler.Scheduler", needed_by=(SHARD,))
class ShardingScheduler(Protocol):
    req_to_token_pool: Any

    def init_model_config(self) -> None: ...
    def run_batch(self, batch: object, *args: object) -> object: ...


@describes("srt.model_executor.pool_configurator.", needed_by=(SHARD,))
class DSV4PoolConfigurator(Protocol):
    def _compressed_bytes_per_full_token(self, ratio: int) -> float: ...
    def _get_bytes_per_full_token(self) -> float: ...
    def calculate_pool_sizes(self, available_bytes: int, page_size: int) -> object: ...


@describes(f"{_BACKEND}.DeepseekV4AttnBackend", needed_by=(SHARD,))
class ShardingBackend(DeepseekV4AttnBackend, Protocol):
    _flash_mla_with_kvcache: Callable[..., tuple[Tensor, Tensor]]
    sparse_prefill_kv_buffer: Any
    trtllm_attn: bool
    mega_attn: bool

    def constructor(self, *args: object) -> None: ...
    def _forward_attention(
        self, q: object, k: object, v: object, layer: object, forward_batch: object, *args: object
    ) -> object: ...


@describes("srt.layers.radix_attention.", needed_by=(SHARD,))
class RadixAttention(Protocol):
    layer_id: int
    tp_q_head_num: int


@describes(f"{_BACKEND}.DSV4AttnMetadata", needed_by=(SHARD,))
class ShardingMetadata(Protocol):
    has_c4: bool
    c4_out_loc: Tensor
    page_table: Tensor

    def init_compression_metadata(self, *args: object) -> None: ...


@describes(_BACKEND, needed_by=(SHARD,))
class BackendFunctions(Protocol):
    _create_flashmla_metadata: object


@describes("srt.managers.req.Req", needed_by=(SHARD,))
class ShardingReq(Protocol):
    kv: Any
    full_untruncated_fill_ids: Sequence[int]


@describes("srt.managers.schedule_batch.ScheduleBatch", needed_by=(SHARD,))
class ShardingBatch(Protocol):
    reqs: list[ShardingReq]


@describes("srt.managers.scheduler_components.prefill_admission.PrefillAdder", needed_by=(SHARD,))
class ShardingAdder(Protocol):
    can_run_list: list[ShardingReq]

    def add_one_req(self, req: ShardingReq, *args: object) -> object: ...
