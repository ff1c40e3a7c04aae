"""The attention backend of a model that computes no attention."""

from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

_runners: list[Any] = []  # the target's comes first


class NoAttention(AttentionBackend):
    """SGLang's forward context finds the pools through the attention backend."""

    def __init__(self, runner: Any) -> None:
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        _runners.append(runner)
        if runner.is_draft_worker:  # SGLang shows neither model the other's pool
            target = _runners[0]
            runner.model.attach(target.model, target.token_to_kv_pool, runner.token_to_kv_pool)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """There is none."""

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        return 1

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1
