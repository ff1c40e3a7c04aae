"""An estimate of what a model's weights take of each GPU, and of the room that they leave."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import fraction, parse_json, whole_number
from sgl_dsv4_pools.geometry.model import PRESETS, V41_FLASH, ModelShape
from sgl_dsv4_pools.launchfiles.launch import Launch
from sgl_dsv4_pools.planning.expert_format import BYTES_A_WEIGHT
from sgl_dsv4_pools.planning.gpus import Gpu
from sgl_dsv4_pools.planning.models import with_draft
from sgl_dsv4_pools.planning.respelling import ENGRAM_CONFIG, ENGRAM_ON_HOST

_OFFLOAD = "--cpu-offload-gb"  # in GiB, of each rank's layers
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
    expert_format: str = "fp4"

    def rank_bytes(self, shape: ModelShape, launch: Launch) -> int:
        hidden, expert = self.hidden_size, 3 * self.hidden_size * self.moe_intermediate_size
        heads, outputs = self.num_attention_heads * shape.head_dim, max(shape.output_groups, 1)
        routed = self.n_routed_experts * expert * BYTES_A_WEIGHT[self.expert_format]
        split = heads * (self.q_lora_rank + self.o_lora_rank) + outputs * self.o_lora_rank * hidden
        whole = hidden * (self.q_lora_rank + shape.head_dim + 2 * self.n_routed_experts)
        whole += 6 * hidden * shape.head_dim + self.q_lora_rank * _INDEXER_WIDTH // 2  # compressors
        layer = routed / launch["--tp-size"] + (split + expert) / launch.attn_tp + whole
        drafts = with_draft(shape, launch).draft_layers if launch.draft_tokens(shape) else 0
        layers = (len(shape.ratios) + drafts) * layer / launch["--pp-size"]
        offloaded = whole_number(launch.lookup(_OFFLOAD) or 0, _OFFLOAD, 0, 1 << 20) << 30
        ends = 4 * self.vocab_size * hidden / launch.attn_tp
        return int(max(layers - offloaded, 0) + ends + self.table_bytes * _table_share(launch))


_KNOWN = {
    PRESETS["flash"]: Weights(4096, 2048, 256, 64, 1024),
    PRESETS["pro"]: Weights(7168, 3072, 384, 128, 1536),
    V41_FLASH: Weights(5120, 2304, 384, 64, 1280, table_bytes=768 * 10**6 * 256),
}


def weights_of(shape: ModelShape, config: Mapping[str, Any]) -> Weights | None:
    """From `config` where it has the sizes, or else those of the published model of this shape."""
    alike = (
        w for known, w in _KNOWN.items() if replace(shape, draft_layers=known.draft_layers) == known
    )
    weights, keys = next(alike, None), Weights._fields[:7]
    if all(key in config for key in keys):
        sizes = (whole_number(config[key], key, 0, 1 << 24) for key in keys)
        weights = Weights(*sizes, weights.table_bytes if weights else 0)  # type: ignore[call-arg, arg-type]
    if weights and isinstance(tables := config.get("engram_num_embeddings"), list):
        rows = sum(whole_number(count, "engram_num_embeddings", 0, 1 << 40) for count in tables)
        size = rows * whole_number(config.get("engram_head_dim"), "engram_head_dim", 0, 1 << 24)
        quantization = config.get("quantization_config")
        if isinstance(quantization, dict) and quantization.get("engram_embed_quant") == "mxfp4":
            size = int(size * BYTES_A_WEIGHT["fp4"])
        weights = weights._replace(table_bytes=size)
    return weights


def has_tables_on_host(launch: Launch) -> bool:
    return bool(_engram_config(launch).get("placement") == "cpu" or launch.lookup(ENGRAM_ON_HOST))


def _table_share(launch: Launch) -> float:
    """Of V4.1's n-gram tables, on one GPU. Several servers may share them as a group."""
    if has_tables_on_host(launch):
        return 0
    gpus = _engram_config(launch).get("group_size") or launch["--tp-size"]
    return 1 / whole_number(gpus, f"group_size in {ENGRAM_CONFIG}", 1, 1 << 20)


def _engram_config(launch: Launch) -> dict[str, Any]:
    item = next((t for t in reversed(launch.typed) if t.name == ENGRAM_CONFIG), None)
    # A recipe may give it as a YAML mapping, which only the words have in full.
    text = item.words[1] if item and item.words[1:] else launch.lookup(ENGRAM_CONFIG)
    config = parse_json(text or "{}", ENGRAM_CONFIG)
    if not isinstance(config, dict):
        raise ConfigError(f'{ENGRAM_CONFIG} must be a JSON object, such as {{"placement": "cpu"}}')
    return config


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
