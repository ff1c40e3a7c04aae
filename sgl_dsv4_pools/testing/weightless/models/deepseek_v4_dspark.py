"""Stands in for SGLang's DSpark draft of V4 and V4.1."""

from typing import Any

import torch
from sglang.srt.configs.draft_parallel import DraftParallelSpec, DraftTPExecution
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_context import get_req_to_token_pool
from sglang.srt.models.dspark import VanillaMarkov

from sgl_dsv4_pools.testing.weightless.draft_windows import DraftWindows
from sgl_dsv4_pools.testing.weightless.models.deepseek_v4 import (
    DeepseekV4ForCausalLM,
    logits_of,
    requested_flip,
    token_of,
)

# A block has 0, 1, 2 or 3 right tokens, by its position. The target rejects the rest.
_RIGHT_TOKEN_COUNTS = 4


class DeepseekV4ForCausalLMDSpark(torch.nn.Module):
    """A hidden state is one value, which is a token."""

    draft_parallel_spec = DraftParallelSpec(tp_execution=DraftTPExecution.TARGET_LAYOUT)
    uses_own_vocab_modules = sample_from_anchor = True
    confidence_head = None

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__()
        self.config = config
        self.num_stages = len(config.dspark_target_layer_ids)
        self.start_layer, self.end_layer = 0, self.num_stages
        # Its bias is far too small to outweigh `logits_of`.
        self.markov_head = VanillaMarkov(
            vocab_size=config.vocab_size, markov_rank=config.dspark_markov_rank
        )

    def load_weights(self, weights: Any) -> None:
        self.markov_head.markov_w1.weight.data.zero_()
        self.markov_head.markov_w2.weight.data.zero_()

    def attach(self, target: DeepseekV4ForCausalLM, target_pool: Any, pool: Any) -> None:
        self._windows = target.draft_windows = DraftWindows(target_pool, target.end_layer - 1, pool)
        self._target_digest, self._target_pool = target.digest, target_pool

    def write_target_hidden_kv(
        self, *, main_hidden: torch.Tensor, swa_loc: torch.Tensor, positions: torch.Tensor, **_: Any
    ) -> None:
        kept = swa_loc >= 0  # not a rejected token's
        tokens = main_hidden[kept, 0].long()
        self._windows.write(tokens, positions[kept], swa_loc[kept].long(), requested_flip())

    @torch.no_grad()
    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, forward_batch: Any, **_: Any
    ) -> Any:
        drafted = input_ids.clone()
        if not forward_batch.forward_mode.is_idle():
            size = forward_batch.spec_info.draft_token_num
            requests = forward_batch.req_pool_indices.tolist()
            # DP attention pads the batch, hence the loose zip.
            for request, block, at in zip(
                requests, drafted.split(size), positions.split(size), strict=False
            ):
                block.copy_(self._draft(request, block, at))
        return LogitsProcessorOutput(next_token_logits=None, hidden_states=drafted[:, None].float())

    def _draft(self, request: int, block: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Only the target can foresee its tokens, so it is asked. Its verify step writes again."""
        slots, start = get_req_to_token_pool().req_to_token[request].long(), int(positions[0])
        # As the real draft does, it leaves rows of its own where the accepted tokens' will go.
        swa_slots = self._target_pool.translate_loc_from_full_to_swa(slots[positions]).long()
        self._windows.write(-block, positions, swa_slots)
        drafted, token = block.clone(), block[:1]
        for at in range(min(start % _RIGHT_TOKEN_COUNTS, len(block))):
            digest = self._target_digest(self._target_pool, request, slots[: start + at + 1], token)
            token = drafted[at : at + 1].fill_(token_of(digest, self.config.vocab_size))
        return drafted

    def compute_base_logits(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return logits_of(hidden[:, 0].long(), self.config.vocab_size), hidden


EntryClass = DeepseekV4ForCausalLMDSpark
