"""Stands in for SGLang's V4 model: its next token is a digest of the request's cache."""

import os
from collections.abc import Callable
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
from sgl_dsv4_pools.testing.weightless.draft_windows import DraftWindows
from sgl_dsv4_pools.testing.weightless.oracle import OracleStep
from sgl_dsv4_pools.testing.weightless.setup import FLIP_FILE_VARIABLE

_NORM = "input_layernorm"


class DeepseekV4ForCausalLM(torch.nn.Module):
    draft_windows: DraftWindows | None = None  # a DSpark draft sets it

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

    def set_dspark_layers_to_capture(self, layers: list[int]) -> None:
        """Every layer's hidden state is the token."""

    def get_input_embeddings(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return _hidden_states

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
        logits = logits_of(token_of(digests, self.config.vocab_size), self.config.vocab_size)
        hidden = _hidden_states(input_ids) if self.draft_windows else None
        return LogitsProcessorOutput(next_token_logits=logits, hidden_states=hidden)

    def digest(
        self, pool: Any, request: int, slots: torch.Tensor, new: torch.Tensor, flip: str = ""
    ) -> int:
        """Caches the `new` tokens, which have the last of `slots`."""
        step = OracleStep(pool, request, slots, new, flip)
        return sum(map(step.run_layer, range(self.start_layer, self.end_layer)))

    def _digests(self, tokens: torch.Tensor, batch: Any) -> torch.Tensor:
        """One for each request, or for each token of a draft that is being verified."""
        if batch.forward_mode.is_idle():
            return torch.zeros(0, dtype=torch.int64)
        pool, table = get_token_to_kv_pool(), get_req_to_token_pool().req_to_token
        verifying, lengths = batch.forward_mode.is_target_verify(), batch.seq_lens
        if verifying:
            counts = [batch.spec_info.draft_token_num] * batch.batch_size
            lengths = lengths + batch.spec_info.draft_token_num
        elif batch.forward_mode.is_extend():
            counts = batch.extend_seq_lens.tolist()
        else:
            counts = [1] * batch.batch_size
        requests, flip, digests = batch.req_pool_indices.tolist(), requested_flip(), []
        # DP attention pads the batch, hence the cut and the loose zip.
        new_tokens = tokens[: sum(counts)].split(counts)
        for request, length, new in zip(requests, lengths.tolist(), new_tokens, strict=False):
            slots, end = table[request, :length].long(), length - len(new)
            damage = self.draft_windows.damage(request, slots[:end]) if self.draft_windows else 0
            for step in new.split(1) if verifying else [new]:
                end += len(step)
                digests.append(damage + self.digest(pool, request, slots[:end], step, flip))
        return _across_ranks(torch.tensor(digests, dtype=torch.int64))


def requested_flip() -> str:
    flip_file = os.environ.get(FLIP_FILE_VARIABLE)
    return Path(flip_file).read_text().strip() if flip_file else ""


def token_of(digest: Any, vocab_size: int) -> Any:
    """Of one digest, or of a tensor of them."""
    return FIRST_TOKEN + digest % (vocab_size - FIRST_TOKEN)


def logits_of(tokens: torch.Tensor, vocab_size: int) -> torch.Tensor:
    logits = torch.zeros(len(tokens), vocab_size, device=tokens.device)
    return logits.scatter_(1, tokens[:, None], 100.0)


def _hidden_states(tokens: torch.Tensor) -> torch.Tensor:
    return tokens[..., None].float()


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
