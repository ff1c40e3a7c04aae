"""Stopping a server that cannot shard its KV, before it loads any weights."""

from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.runtime_context import (
    get_device,
    get_disagg,
    get_exec,
    get_parallel,
    get_server_args,
)

from sgl_dsv4_pools.compat.api_check import StartupError
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.config.sharding import PREFILL_GRAPHS, shard_refusals
from sgl_dsv4_pools.geometry.model import ModelShape


def require_shardable(settings: Settings, config: ModelConfig) -> None:
    parallel, role = get_parallel(), get_disagg().disaggregation_mode
    ratios = tuple(config.compress_ratios[: config.hf_config.num_hidden_layers])
    reasons = list(
        shard_refusals(
            settings,
            ModelShape(ratios, tuple(config.hf_config.kv_source_layer_ids or ())),
            role,
            get_disagg().disaggregation_transfer_backend,
            attn_tp=parallel.attn_tp_size,
            ranks_a_node=parallel.tp_size * parallel.pp_size // parallel.nnodes,
            setting=_setting,
        )
    )
    # SGLang may have turned them on without the flag.
    graphs = get_exec().graph.cuda_graph_config.prefill.backend
    if role != "decode" and get_device().device == "cuda" and graphs != "disabled":
        reasons.append(PREFILL_GRAPHS)
    if reasons:
        raise StartupError(f"dsv4-pools: {' '.join(dict.fromkeys(reasons))}")


def _setting(name: str) -> object:
    """The value of a flag or of an environment variable."""
    if name.startswith("--"):
        return getattr(get_server_args(), name[2:].replace("-", "_"), None)
    return getattr(envs, name).get()
