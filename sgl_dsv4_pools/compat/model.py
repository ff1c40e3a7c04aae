"""The model: its config, its weights, its layers, and the ranks that run it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.config.features import INDEXER, POOLS, SHARD, STORAGE_CHECK

# In place of a feature. It is checked once the scheduler is built, as importing the model runner
# sooner would load much of SGLang before our hooks are applied.
MODEL_RUNNER = "model runner"
_ATTENTION = "srt.layers.attention"

requires("srt.configs.model_config", "is_deepseek_v4", needed_by=(POOLS,))
requires(
    "srt.model_executor.forward_mode.ForwardMode", "EXTEND MIXED is_idle", needed_by=(INDEXER,)
)
requires(
    "srt.model_executor.forward_mode.ForwardMode", "is_decode is_target_verify", needed_by=(SHARD,)
)
requires(
    "srt.state_capturer",
    "indexer_topk.get_global_indexer_capturer base.BaseTopkCapturer.capture",
    needed_by=(INDEXER,),
)
requires(
    _ATTENTION,
    "dsa.dsa_topk_backend.DSATopKBackend.should_use_topk_v2",
    needed_by=(INDEXER,),
)
requires(
    _ATTENTION,
    "dsv4.sparse_prefill_utils.SparsePrefillKVBuffer.forget_head",
    needed_by=(SHARD,),
)
requires(
    "srt.distributed.parallel_state.GroupCoordinator",
    "all_gather all_to_all_single",
    needed_by=(SHARD,),
)


@describes("srt.configs.model_config.", needed_by=(POOLS,))
class ModelConfig(Protocol):
    hf_config: Any
    context_len: int
    model_path: str
    revision: str | None
    compress_ratios: Sequence[int]


@describes("srt.configs.deepseek_v4.", needed_by=(STORAGE_CHECK, SHARD))
class DeepSeekV4Config(Protocol):
    num_hidden_layers: int
    kv_source_layer_ids: Sequence[int] | None
    index_topk: int
    rope_theta: float
    compress_rope_theta: float
    rope_scaling: Mapping[str, float] | None
    rms_norm_eps: float
    num_experts_per_tok: int
    routed_scaling_factor: float


@describes("srt.configs.load_config.", needed_by=(STORAGE_CHECK,))
class LoadConfig(Protocol):
    download_dir: str | None


@describes("srt.model_executor.model_runner.", needed_by=(MODEL_RUNNER,))
class ModelRunner(Protocol):
    model: Any  # a torch module
    model_config: ModelConfig
    load_config: LoadConfig


@describes("srt.managers.tp_worker.", needed_by=(MODEL_RUNNER,))
class TpModelWorker(Protocol):
    model_runner: ModelRunner


@describes("srt.distributed.parallel_state.", needed_by=(POOLS,))
class GroupCoordinator(Protocol):
    ranks: list[int]
    world_size: int
    cpu_group: object


@describes(f"{_ATTENTION}.dsv4.indexer.", needed_by=(INDEXER,))
class C4Indexer(Protocol):
    layer_id: int


@describes(f"{_ATTENTION}.deepseek_v4_backend.DSV4AttnMetadata", needed_by=(INDEXER,))
class IndexerAttnMetadata(Protocol):
    has_c4: bool
    positions: Tensor
    c4_sparse_page_indices: Tensor
    c4_sparse_raw_indices: Tensor | None


@describes(f"{_ATTENTION}.deepseek_v4_backend.", needed_by=(INDEXER,))
class DSV4RawVerifyMetadata(Protocol):
    verify_lens: Tensor | None


@describes("srt.layers.radix_attention.", needed_by=(SHARD,))
class RadixAttention(Protocol):
    layer_id: int
    tp_q_head_num: int
