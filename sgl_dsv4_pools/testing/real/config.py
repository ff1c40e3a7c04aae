"""The `config.json` of the seeded checkpoints: a Flash model's widths, with few experts."""

from dataclasses import replace
from typing import Any

from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.testing.model import FIRST_TOKEN, cache_config

SCALE_BLOCK = 128
NOISE_TOKEN = FIRST_TOKEN - 1  # DSpark's input where the token is yet to be drafted
_DSPARK_STAGES, _DSPARK_BLOCK = 3, 5  # as published
_V4 = {
    "hidden_size": 4096,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "moe_intermediate_size": 256,
    "expert_dtype": "fp8",
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 65536,
    },
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [SCALE_BLOCK, SCALE_BLOCK],
    },
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
# There is no Engram table: it needs a tokenizer, and keeps nothing in the KV cache.
_V41 = {
    "hidden_size": 5120,
    "q_lora_rank": 1280,
    "index_n_heads": 32,
    "num_hash_layers": 0,
    "candidate_block_size": 8,
    "candidate_topk_blocks": 256,  # 2,048 keys, so that the longest test prompts exceed them
}
_LAYERS_AN_INDEXER = 4  # after V4.1's last source layer


def with_dspark(shape: ModelShape) -> ModelShape:
    """`shape`, with DSpark's stages as its draft in place of an MTP layer."""
    return replace(
        shape,
        dspark_stages=min(shape.dspark_stages or _DSPARK_STAGES, len(shape.ratios)),
        dspark_block=shape.dspark_block or _DSPARK_BLOCK,
    )


def model_config(shape: ModelShape) -> dict[str, Any]:
    config = cache_config(shape) | _V4
    if shape.kv_source_layers:
        config |= _V41 | _indexers(shape)
        shape = with_dspark(shape)  # V4.1 has no other draft
    if stages := shape.dspark_stages:
        layers = len(shape.ratios)
        config |= {
            "compress_ratios": [*shape.ratios, *[0] * stages],
            "dspark_target_layer_ids": list(range(layers - stages, layers)),
            "dspark_block_size": shape.dspark_block or _DSPARK_BLOCK,
            "dspark_markov_rank": 256,
            "dspark_noise_token_id": NOISE_TOKEN,
        }
    return config


def _indexers(shape: ModelShape) -> dict[str, Any]:
    """The last source layer picks candidate blocks, and the indexers after it choose among them."""
    last = max(shape.kv_source_layers)
    later = range(len(shape.ratios) - 1, last, -_LAYERS_AN_INDEXER)
    readers = [layer for layer in later if shape.ratios[layer] == 1]
    return {
        "index_source_layer_ids": sorted([*shape.kv_source_layers, *readers]),
        "candidate_source_layer_id": last if readers else -1,
    }
