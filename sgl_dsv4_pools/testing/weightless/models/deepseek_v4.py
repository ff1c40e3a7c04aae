"""Stands in for SGLang's V4 model: its next token is a digest of the request's cache."""

import os
from pathlib import Path
from typing import Any

import torch
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.model_executor.forward_context import get_req_to_token_pool, get_token_to_kv_pool
from sglang.srt.runtime_context import get_parallel
from torch.nn import ModuleDict

from sgl_dsv4_pools.testing.model import FIRST_TOKEN
from sgl_dsv4_pools.testing.weightless.oracle import OracleStep
from sgl_dsv4_pools.testing.weightless.setup import FLIP_FILE_VARIABLE

_NORM = "input_layernorm"


class DeepseekV4ForCausalLM(torch.nn.Module):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__()
        self.config = config
        self.start_layer, self.end_layer = get_pp_indices(
            config.num_hidden_layers, get_parallel().pp_rank, get_parallel().pp_size
        )
        # Never read. They give loaders, and the check of a pair's weights, something to hold.
        norms = {at: torch.nn.RMSNorm(8) for at in range(self.start_layer, self.end_layer)}
        self.layers = ModuleDict({str(at): ModuleDict({_NORM: n}) for at, n in norms.items()})

    def load_weights(self, weights: Any) -> None:
        self.load_state_dict(dict(weights), strict=False)

    @torch.no_grad()
    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        forward_batch: Any,
        pp_proxy_tensors: Any = None,
        **_: Any,
    ) -> Any:
        digests = self._digests(input_ids.long(), forward_batch).to(input_ids.device)
        if self.start_layer:
            digests += pp_proxy_tensors["digests"]
        if self.end_layer < self.config.num_hidden_layers:
            return PPProxyTensors({"digests": digests})
        choices = self.config.vocab_size - FIRST_TOKEN
        logits = torch.zeros(len(digests), self.config.vocab_size, device=input_ids.device)
        logits.scatter_(1, FIRST_TOKEN + digests[:, None] % choices, 100.0)
        return LogitsProcessorOutput(next_token_logits=logits)

    def _digests(self, tokens: torch.Tensor, batch: Any) -> torch.Tensor:
        if batch.forward_mode.is_idle():
            return torch.zeros(0, dtype=torch.int64)
        pool, slots = get_token_to_kv_pool(), get_req_to_token_pool().req_to_token
        extending = batch.forward_mode.is_extend()
        counts = batch.extend_seq_lens.tolist() if extending else [1] * batch.batch_size
        requests, lengths = batch.req_pool_indices.tolist(), batch.seq_lens.tolist()
        flip_file = os.environ.get(FLIP_FILE_VARIABLE)
        flip = Path(flip_file).read_text().strip() if flip_file else ""
        digests = []
        # DP attention pads the batch, hence the cut and the loose zip.
        new_tokens = tokens[: sum(counts)].split(counts)
        for request, length, new in zip(requests, lengths, new_tokens, strict=False):
            step = OracleStep(pool, request, slots[request, :length].long(), new, flip)
            digests.append(sum(map(step.run_layer, range(self.start_layer, self.end_layer))))
        return _across_ranks(torch.tensor(digests, dtype=torch.int64))


def _across_ranks(digests: torch.Tensor) -> torch.Tensor:
    """The digests that all attention-TP ranks share, or other values if any rank's differ."""
    if get_parallel().attn_tp_size == 1:
        return digests
    extremes = torch.stack((digests, -digests))
    group = get_parallel().attn_tp_group.cpu_group
    torch.distributed.all_reduce(extremes, torch.distributed.ReduceOp.MAX, group)
    highest, lowest = extremes[0], -extremes[1]
    return highest + (highest - lowest)


EntryClass = DeepseekV4ForCausalLM
