"""SGLang's settings and environment variables. `get_memory()` has the fields of `Memory`."""

from typing import Protocol

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.config.features import (
    HANDOFF,
    HOST,
    INDEXER,
    LAYOUT_CHECK,
    PAIRING,
    POOLS,
    RETRACTION,
    SHARD,
)
from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.config.sharding import EXCLUDED_SETTINGS

_CONTEXT, _FIELDS, _VARIABLES = "srt.runtime_context", "srt.arg_groups.fields", "srt.environ.envs"
_MEMORY, _PARALLEL = f"{_FIELDS}.memory.Memory", f"{_FIELDS}.parallel.Parallel"
_DISAGG, _SCHEDULE = f"{_FIELDS}.disagg.Disagg", f"{_FIELDS}.schedule.Schedule"
_EXEC, _PD = f"{_FIELDS}.exec_", (HANDOFF, PAIRING)

# What every server reads, or several features do.
requires(
    _CONTEXT,
    "get_device get_disagg get_exec get_memory get_parallel get_schedule get_spec",
    needed_by=(POOLS,),
)
requires("srt.utils", "is_hip", needed_by=(POOLS,))
requires(
    _VARIABLES, "SGLANG_RUST_SERVER SGLANG_RADIX_FORCE_MISS", needed_by=(POOLS,), since=FULL_RELEASE
)
requires(f"{_FIELDS}.device.Device", "device use_ray", needed_by=(POOLS,))
requires(
    _DISAGG,
    "disaggregation_mode disaggregation_transfer_backend enable_pd_role_switch "
    "disaggregation_decode_enable_radix_cache disaggregation_enable_kv_checksum",
    needed_by=(POOLS,),
)
requires(_EXEC, "ExecKernel.enable_deepseek_v4_fp4_indexer", needed_by=(POOLS,))
requires(
    _MEMORY, "disable_radix_cache enable_hierarchical_cache enable_hisparse", needed_by=(POOLS,)
)
requires(
    _PARALLEL,
    "nnodes node_rank world_group dcp_size dp_rank dp_size pp_rank pp_size tp_rank tp_size "
    "attn_cp_size attn_dp_size attn_tp_group attn_tp_rank attn_tp_size",
    needed_by=(POOLS,),
)
requires(_PARALLEL, "num_dp_ranks", needed_by=(POOLS,), since="0.5.23")
requires(_SCHEDULE, "disable_overlap_schedule", needed_by=(POOLS,))
requires(
    f"{_FIELDS}.spec.Spec", "speculative_algorithm speculative_num_draft_tokens", needed_by=(POOLS,)
)

requires(
    _VARIABLES,
    "SGLANG_RUST_SERVER SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER",
    needed_by=(*_PD, LAYOUT_CHECK),
)
requires(
    _VARIABLES,
    "MOONCAKE_PROTOCOL SGLANG_DISAGGREGATION_NIXL_BACKEND "
    "SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS.override "
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE "
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.is_set",
    needed_by=_PD,
)
requires(_CONTEXT, "get_serving", needed_by=_PD)
requires(f"{_FIELDS}.serving.Serving", "api_key", needed_by=(PAIRING,))

requires(_DISAGG, "disaggregation_decode_retraction_backup", needed_by=(RETRACTION,))
requires(_SCHEDULE, "launches_before_result", needed_by=(RETRACTION,))
requires(_VARIABLES, "SGLANG_TEST_RETRACT", needed_by=(RETRACTION,))

requires(
    _MEMORY,
    "hicache_size hicache_ratio hicache_host_memory_fraction hicache_host_memory_mode "
    "hicache_io_backend hicache_mem_layout hicache_write_policy "
    "hicache_storage_backend hicache_storage_backend_extra_config",
    needed_by=(HOST,),
)
requires(_MEMORY, "hicache_storage_key_scheme", needed_by=(HOST,), since=FULL_RELEASE)
requires(
    f"{_EXEC}.ExecFeatures",
    "enable_encoder_swa_bounded_replay enable_memory_saver",
    needed_by=(HOST,),
)

requires(_VARIABLES, "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", needed_by=(INDEXER,))

requires(_CONTEXT, "get_platform get_server_args", needed_by=(SHARD,))
requires(_SCHEDULE, "chunked_prefill_size max_running_requests", needed_by=(SHARD,))
requires(_EXEC, "ExecGraph.cuda_graph_config", needed_by=(SHARD,))
requires(
    "srt.server_args.ServerArgs",
    "watchdog_timeout attn_cp_size attn_dp_size moe_a2a_backend "
    "cuda_graph_backend_prefill dsv4_attn_backend",
    needed_by=(SHARD,),
)
requires(_VARIABLES, "SGLANG_DEEPEP_V2_FORCE_MAX_LEN", needed_by=(SHARD,))
# Under another name, one of these would no longer be refused.
for setting in EXCLUDED_SETTINGS:
    if setting.startswith("--"):
        requires("srt.server_args.ServerArgs", setting[2:].replace("-", "_"), needed_by=(SHARD,))
    else:
        requires(_VARIABLES, setting, needed_by=(SHARD,))


@describes("srt.model_executor.cuda_graph_config.", needed_by=(SHARD,))
class PhaseConfig(Protocol):
    backend: str


@describes("srt.model_executor.cuda_graph_config.", needed_by=(SHARD,))
class CudaGraphConfig(Protocol):
    prefill: PhaseConfig
