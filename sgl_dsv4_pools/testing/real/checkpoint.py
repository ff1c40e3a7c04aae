"""A small checkpoint of seeded weights for SGLang's V4 class.

Attention, the compressors and the indexer have V4-Flash's widths, so the cache and its kernels
are the real ones. The experts and the vocabulary are shrunk: 43 layers take 8 GB.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.testing.model import VOCAB_SIZE, cache_config

_HIDDEN, _HEADS, _RANK, _OUTPUT_GROUPS, _STREAMS = 4096, 64, 1024, 8, 4
_EXPERTS, _EXPERT_WIDTH, _EXPERTS_A_TOKEN, _HASHED_LAYERS = 16, 256, 6, 3
_SCALE_BLOCK = 128
_REST_OF_CONFIG = {
    "hidden_size": _HIDDEN,
    "q_lora_rank": _RANK,
    "o_lora_rank": _RANK,
    "o_groups": _OUTPUT_GROUPS,
    "hc_mult": _STREAMS,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "n_routed_experts": _EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": _EXPERTS_A_TOKEN,
    "num_hash_layers": _HASHED_LAYERS,
    "moe_intermediate_size": _EXPERT_WIDTH,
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
        "weight_block_size": [_SCALE_BLOCK, _SCALE_BLOCK],
    },
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}

Tensors = Iterator[tuple[str, torch.Tensor]]


def write_checkpoint(folder: Path, shape: ModelShape, seed: int = 0, device: str = "cuda") -> None:
    """Each device draws other numbers from a seed, so let all servers read one folder."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(cache_config(shape) | _REST_OF_CONFIG))
    draw = _Draw(shape, torch.Generator(device).manual_seed(seed))
    parts = {f"layers.{at}": draw.layer(at) for at in range(len(shape.ratios))}
    for name, tensors in {**parts, "mtp.0": draw.draft(), "": draw.ends()}.items():
        held = {key: tensor.cpu() for key, tensor in _under(name, tensors)}
        # SGLang looks for the experts' dtype in the first file by name.
        save_file(held, folder / f"{name or 'others'}.safetensors")
    torch.cuda.empty_cache()


class _Draw:
    def __init__(self, shape: ModelShape, generator: torch.Generator) -> None:
        self._shape, self._generator = shape, generator
        # The embedding outweighs the layers, and the draft passes it through. So the draft
        # often agrees with the model, and MTP has tokens to accept.
        self._embedding_size = 2.0 ** round(math.log2(2 * math.sqrt(len(shape.ratios))))

    def ends(self) -> Tensors:
        yield "embed.weight", self._normal(self._embedding_size, VOCAB_SIZE, _HIDDEN).bfloat16()
        yield "head.weight", self._matrix(VOCAB_SIZE, _HIDDEN).bfloat16()
        yield from self._exit()

    def draft(self) -> Tensors:
        yield from self.layer(None)
        yield from self._exit()
        yield from ((f"{name}.weight", self._gains(_HIDDEN)) for name in ("enorm", "hnorm"))
        yield from _fp8("e_proj", torch.eye(_HIDDEN) * self._embedding_size)
        yield from _fp8("h_proj", self._matrix(_HIDDEN, _HIDDEN) / 2)

    def layer(self, number: int | None) -> Tensors:
        """None is the draft's."""
        yield from _under(
            "attn", self._attention(0 if number is None else self._shape.ratios[number])
        )
        yield from _under("ffn", self._experts(number in range(_HASHED_LAYERS)))
        for half in ("attn", "ffn"):
            yield f"{half}_norm.weight", self._gains(_HIDDEN)
            yield from self._stream_mix(f"hc_{half}", _STREAMS * (_STREAMS + 2), 3)

    def _exit(self) -> Tensors:
        yield "norm.weight", self._gains(_HIDDEN)
        yield from self._stream_mix("hc_head", _STREAMS, 1)

    def _attention(self, ratio: int) -> Tensors:
        head, key = self._shape.head_dim, self._shape.index_head_dim
        projections = {
            "wq_a": (_RANK, _HIDDEN),
            "wq_b": (_HEADS * head, _RANK),
            "wkv": (head, _HIDDEN),
            "wo_a": (_OUTPUT_GROUPS * _RANK, _HEADS * head // _OUTPUT_GROUPS),
            "wo_b": (_HIDDEN, _OUTPUT_GROUPS * _RANK),
        }
        if ratio:
            yield from _under("compressor", self._compressor(ratio, head))
        if ratio == 4:
            projections["indexer.wq_b"] = (_HEADS * key, _RANK)
            yield "indexer.weights_proj.weight", self._matrix(_HEADS, _HIDDEN).bfloat16()
            yield from _under("indexer.compressor", self._compressor(ratio, key))
        for name, size in projections.items():
            yield from _fp8(name, self._matrix(*size))
        yield "q_norm.weight", self._gains(_RANK)
        yield "kv_norm.weight", self._gains(head)
        yield "attn_sink", self._normal(1, _HEADS)

    def _compressor(self, ratio: int, record: int) -> Tensors:
        outputs = 2 * record if ratio == 4 else record  # a c4 record spans two blocks
        for name in ("wkv", "wgate"):
            yield f"{name}.weight", self._matrix(outputs, _HIDDEN).bfloat16()
        yield "ape", self._normal(0.5, ratio, outputs)
        yield "norm.weight", self._gains(record)

    def _experts(self, routed_by_token: bool) -> Tensors:
        yield "gate.weight", self._matrix(_EXPERTS, _HIDDEN).bfloat16()
        if routed_by_token:
            picks = self._normal(1, VOCAB_SIZE, _EXPERTS).topk(_EXPERTS_A_TOKEN).indices
            yield "gate.tid2eid", picks.int()
        else:
            yield "gate.bias", self._normal(0.02, _EXPERTS)
        up, down = (_EXPERT_WIDTH, _HIDDEN), (_HIDDEN, _EXPERT_WIDTH)
        for expert in ("shared_experts", *(f"experts.{at}" for at in range(_EXPERTS))):
            for name, size in (("w1", up), ("w2", down), ("w3", up)):
                yield from _fp8(f"{expert}.{name}", self._matrix(*size))

    def _stream_mix(self, name: str, outputs: int, scales: int) -> Tensors:
        yield f"{name}_fn", self._matrix(outputs, _STREAMS * _HIDDEN)
        yield f"{name}_base", self._normal(0.5, outputs)
        yield f"{name}_scale", 0.5 + self._normal(0.05, scales)

    def _gains(self, width: int) -> torch.Tensor:
        return (1 + self._normal(0.1, width)).bfloat16()

    def _matrix(self, outputs: int, inputs: int) -> torch.Tensor:
        """Keeps the size of its input."""
        return self._normal(1 / math.sqrt(inputs), outputs, inputs)

    def _normal(self, deviation: float, *size: int) -> torch.Tensor:
        return deviation * torch.randn(
            size, generator=self._generator, device=self._generator.device
        )


def _fp8(name: str, matrix: torch.Tensor) -> Tensors:
    scale = 2.0 ** math.ceil(math.log2(matrix.abs().max() / 256))
    yield f"{name}.weight", (matrix / scale).to(torch.float8_e4m3fn)
    yield f"{name}.scale", torch.full([side // _SCALE_BLOCK for side in matrix.shape], scale)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return ((f"{prefix}.{name}".removeprefix("."), tensor) for name, tensor in tensors)
