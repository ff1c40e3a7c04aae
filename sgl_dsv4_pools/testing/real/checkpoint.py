"""A small checkpoint of seeded weights for SGLang's V4 class, which also serves V4.1.

Attention, the compressors and the indexer have the Flash models' widths, so the cache and its
kernels are the real ones. The experts and the vocabulary are shrunk: 43 layers take 8 GB.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from sgl_dsv4_pools.geometry.model import SHARED_RATIOS, ModelShape
from sgl_dsv4_pools.testing.model import VOCAB_SIZE
from sgl_dsv4_pools.testing.real.config import NOISE_TOKEN, SCALE_BLOCK, model_config

# The best of 1,024 logits is about 3.2 deviations up, so with this lead a token mostly wins.
_MARKOV_LEAD = 4.5

Tensors = Iterator[tuple[str, torch.Tensor]]


def write_checkpoint(folder: Path, shape: ModelShape, seed: int = 0, device: str = "cuda") -> None:
    """Each device draws other numbers from a seed, so let all servers read one folder."""
    folder.mkdir(parents=True)
    config = model_config(shape)
    (folder / "config.json").write_text(json.dumps(config))
    for name, tensors in _Draw(config, torch.Generator(device).manual_seed(seed)).parts():
        held = {key: tensor.cpu() for key, tensor in _under(name, tensors)}
        # SGLang looks for the experts' dtype in the first file by name.
        save_file(held, folder / f"{name or 'others'}.safetensors")
    torch.cuda.empty_cache()


class _Draw:
    def __init__(self, config: dict[str, Any], generator: torch.Generator) -> None:
        self._config, self._generator = config, generator
        self._hidden, self._streams = config["hidden_size"], config["hc_mult"]
        self._stages = len(config.get("dspark_target_layer_ids", ()))
        # The embedding outweighs the layers, and the draft passes it through. So the draft
        # often agrees with the model, and has tokens to accept.
        self._embedding_size = 2.0 ** round(math.log2(2 * math.sqrt(config["num_hidden_layers"])))

    def parts(self) -> Iterator[tuple[str, Tensors]]:
        """A prefix and its tensors, for each file."""
        for number in range(self._config["num_hidden_layers"]):
            yield f"layers.{number}", self._layer(number)
        if not self._stages:
            yield "mtp.0", self._mtp()
        ends = dict(self._ends())
        yield "", iter(ends.items())
        for stage in range(self._stages):
            yield f"mtp.{stage}", self._dspark_stage(stage, ends)

    def _ends(self) -> Tensors:
        embedding = self._normal(self._embedding_size, VOCAB_SIZE, self._hidden)
        if self._stages:  # so that attention over the draft's SWA pages decides the draft's logits
            embedding[NOISE_TOKEN] /= 256
        yield "embed.weight", embedding.bfloat16()
        yield "head.weight", self._matrix(VOCAB_SIZE, self._hidden).bfloat16()
        yield from self._exit()

    def _mtp(self) -> Tensors:
        yield from self._layer(None)
        yield from self._exit()
        yield from ((f"{name}.weight", self._gains(self._hidden)) for name in ("enorm", "hnorm"))
        yield from _fp8("e_proj", torch.eye(self._hidden) * self._embedding_size)
        yield from _fp8("h_proj", self._matrix(self._hidden, self._hidden) / 2)

    def _dspark_stage(self, stage: int, ends: dict[str, torch.Tensor]) -> Tensors:
        yield from self._layer(None)
        if stage == 0:
            yield from _fp8("main_proj", self._matrix(self._hidden, self._stages * self._hidden))
            yield "main_norm.weight", self._gains(self._hidden)
        if stage == self._stages - 1:
            yield from self._exit()
            yield from _under("markov_head", self._markov_head(ends))

    def _markov_head(self, ends: dict[str, torch.Tensor]) -> Tensors:
        """After each token it favours the one that the model would choose if it had no layers."""
        embedding, gains, head = (ends[f"{x}.weight"].float() for x in ("embed", "norm", "head"))
        successors = (embedding * gains @ head.T).argmax(-1)
        codes = self._matrix(VOCAB_SIZE, self._config["dspark_markov_rank"])  # nearly orthonormal
        yield "markov_w1.weight", (_MARKOV_LEAD * codes[successors]).bfloat16()
        yield "markov_w2.weight", codes.bfloat16()

    def _layer(self, number: int | None) -> Tensors:
        """None is the draft's."""
        yield from _under("attn", self._attention(number))
        yield from _under("ffn", self._experts(number in range(self._config["num_hash_layers"])))
        for half in ("attn", "ffn"):
            yield f"{half}_norm.weight", self._gains(self._hidden)
            yield from self._stream_mix(f"hc_{half}", self._streams * (self._streams + 2), 3)

    def _exit(self) -> Tensors:
        yield "norm.weight", self._gains(self._hidden)
        if not self._config["kv_source_layer_ids"]:  # V4.1 joins its streams with the last mix
            yield from self._stream_mix("hc_head", self._streams, 1)

    def _attention(self, number: int | None) -> Tensors:
        config, hidden = self._config, self._hidden
        head, heads, rank = config["head_dim"], config["num_attention_heads"], config["q_lora_rank"]
        output_rank = config["o_groups"] * config["o_lora_rank"]
        projections = {
            "wq_a": (rank, hidden),
            "wq_b": (heads * head, rank),
            "wkv": (head, hidden),
            "wo_a": (output_rank, heads * head // config["o_groups"]),
            "wo_b": (hidden, output_rank),
        }
        ratio = 0 if number is None else config["compress_ratios"][number]
        key, index_heads = config["index_head_dim"], config["index_n_heads"]
        is_source = number in config["kv_source_layer_ids"]
        if is_source or ratio not in (0, *SHARED_RATIOS):
            yield from _under("compressor", self._compressor(ratio, head))
        if ratio == 4 or number in config.get("index_source_layer_ids", ()):
            projections["indexer.wq_b"] = (index_heads * key, rank)
            yield "indexer.weights_proj.weight", self._matrix(index_heads, hidden).bfloat16()
        if ratio == 4:
            yield from _under("indexer.compressor", self._compressor(ratio, key))
        if is_source:  # V4.1 derives a key from its record
            yield "indexer.wk.weight", self._matrix(key, head).bfloat16()
            yield "indexer.k_norm.weight", self._gains(key)
        for name, size in projections.items():
            yield from _fp8(name, self._matrix(*size))
        yield "q_norm.weight", self._gains(rank)
        yield "kv_norm.weight", self._gains(head)
        yield "attn_sink", self._normal(1, heads)

    def _compressor(self, ratio: int, record: int) -> Tensors:
        outputs = 2 * record if ratio == 4 else record  # a c4 record spans two blocks
        yield "wkv.weight", self._matrix(outputs, self._hidden).bfloat16()
        if ratio > 1:
            yield "wgate.weight", self._matrix(outputs, self._hidden).bfloat16()
        if ratio not in SHARED_RATIOS:
            yield "ape", self._normal(0.5, ratio, outputs)
        yield "norm.weight", self._gains(record)

    def _experts(self, routed_by_token: bool) -> Tensors:
        experts, width = self._config["n_routed_experts"], self._config["moe_intermediate_size"]
        yield "gate.weight", self._matrix(experts, self._hidden).bfloat16()
        if routed_by_token:
            picks = self._normal(1, VOCAB_SIZE, experts).topk(self._config["num_experts_per_tok"])
            yield "gate.tid2eid", picks.indices.int()
        else:
            yield "gate.bias", self._normal(0.02, experts)
        up, down = (width, self._hidden), (self._hidden, width)
        for expert in ("shared_experts", *(f"experts.{at}" for at in range(experts))):
            for name, size in (("w1", up), ("w2", down), ("w3", up)):
                yield from _fp8(f"{expert}.{name}", self._matrix(*size))

    def _stream_mix(self, name: str, outputs: int, scales: int) -> Tensors:
        yield f"{name}_fn", self._matrix(outputs, self._streams * self._hidden)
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
    yield f"{name}.scale", torch.full([side // SCALE_BLOCK for side in matrix.shape], scale)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return ((f"{prefix}.{name}".removeprefix("."), tensor) for name, tensor in tensors)
