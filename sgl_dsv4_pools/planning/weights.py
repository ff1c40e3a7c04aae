"""An estimate of what a model's weights take of each GPU, and of the room that they leave."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.files import fraction, whole_number
from sgl_dsv4_pools.geometry.model import PRESETS, V41_FLASH, ModelShape
from sgl_dsv4_pools.launchfiles.launch import Launch
from sgl_dsv4_pools.planning.gpus import Gpu

_FP4_BYTES = 17 / 32  # with a scale for each 32 values
_INDEXER_WIDTH = 64 * 128
_CONTEXT_MIB = 1024  # CUDA's
# The terms of the reserve from which SGLang works out its default --mem-fraction-static.
_BASE_MIB, _MIB_A_TOKEN, _MIB_A_RANK, _LEAST_RESERVE_MIB = 512, 1.5, 128, 10 << 10
_LEAST_TOKENS, _GRAPH_BATCH = 2048, 512
_GRAPH_MIB_A_REQUEST, _GRAPH_MIB_A_DP_RANK = 2, 3


class Weights(NamedTuple):
    """The fields have the names of a config.json's."""

    hidden_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    num_attention_heads: int
    q_lora_rank: int
    o_lora_rank: int = 1024
    vocab_size: int = 129_280
    table_bytes: int = 0  # V4.1's n-gram embeddings
    has_fp8_experts: bool = False

    def rank_bytes(self, shape: ModelShape, launch: Launch) -> int:
        hidden, expert = self.hidden_size, 3 * self.hidden_size * self.moe_intermediate_size
        heads, outputs = self.num_attention_heads * shape.head_dim, max(shape.output_groups, 1)
        routed = self.n_routed_experts * expert * (1 if self.has_fp8_experts else _FP4_BYTES)
        split = heads * (self.q_lora_rank + self.o_lora_rank) + outputs * self.o_lora_rank * hidden
        whole = hidden * (self.q_lora_rank + shape.head_dim + 2 * self.n_routed_experts)
        whole += 6 * hidden * shape.head_dim + self.q_lora_rank * _INDEXER_WIDTH // 2  # compressors
        layer = routed / launch["--tp-size"] + (split + expert) / launch.attn_tp + whole
        drafts = shape.draft_layers if launch.draft_tokens(shape) else 0
        ends = (
            4 * self.vocab_size * hidden / launch.attn_tp + self.table_bytes / launch["--tp-size"]
        )
        return int((len(shape.ratios) + drafts) * layer / launch["--pp-size"] + ends)


_KNOWN = {
    PRESETS["flash"]: Weights(4096, 2048, 256, 64, 1024),
    PRESETS["pro"]: Weights(7168, 3072, 384, 128, 1536),
    V41_FLASH: Weights(5120, 2304, 384, 64, 1280, table_bytes=768 * 10**6 * 256),
}


def weights_of(shape: ModelShape, name: str, config: Mapping[str, Any]) -> Weights | None:
    """From `config` where it has the sizes, or else those of the published model of this shape."""
    config = {**config.get("text_config", {}), **config}
    known, keys = _KNOWN.get(shape), Weights._fields[:7]
    if all(key in config for key in keys):
        sizes = (whole_number(config[key], key, 0, 1 << 24) for key in keys)
        known = Weights(*sizes, known.table_bytes if known else 0)  # type: ignore[call-arg, arg-type]
    is_fp8 = config.get("expert_dtype") == "fp8" or name.lower().endswith(("-fp8", "-base"))
    return known and known._replace(has_fp8_experts=is_fp8)


def static_bytes(gpu: Gpu, launch: Launch) -> int:
    """What SGLang lets the weights and the cache take together."""
    if (typed := launch["--mem-fraction-static"]) is not None:
        share = fraction(typed, "--mem-fraction-static")
    else:
        share = 1 - _reserve_mib(gpu, launch) / gpu.memory_mib
    return int((gpu.memory_mib - _CONTEXT_MIB) * share) << 20


def _reserve_mib(gpu: Gpu, launch: Launch) -> float:
    """For activations and CUDA graphs."""
    tokens = _LEAST_TOKENS
    if launch.role != "decode":
        chunk = launch["--chunked-prefill-size"] or gpu.chunk_tokens
        tokens = max(chunk // launch.attn_dp, tokens)
    ranks = launch["--tp-size"] * launch["--pp-size"]
    reserve = _BASE_MIB + _MIB_A_TOKEN * tokens + _MIB_A_RANK * ranks
    if launch.role != "prefill":
        reserve += _GRAPH_BATCH * _GRAPH_MIB_A_REQUEST
        if launch.attn_dp > 1:
            reserve += _GRAPH_BATCH * _GRAPH_MIB_A_DP_RANK * launch.attn_dp
    return max(reserve, _LEAST_RESERVE_MIB)
