"""One call of SGLang's `forward_c4_indexer`, run as far as its queries."""

from collections.abc import Callable

import torch

from sgl_dsv4_pools.compat.attention import C4Indexer, DeepseekV4AttnBackend, ForwardBatch
from sgl_dsv4_pools.kernels.scores import Queries


class IndexerCall:
    """The arguments of `forward_c4_indexer`."""

    def __init__(
        self,
        x: torch.Tensor,
        q_lora: torch.Tensor,
        c4_indexer: C4Indexer,
        forward_batch: ForwardBatch,
        alt_streams: object = None,
        enable_multi_stream: bool = False,
        q_lora_ready: object = None,
        skip_compressor: bool = False,
        q_lora_quant: object = None,
    ) -> None:
        self.indexer, self.batch, self._inputs = c4_indexer, forward_batch, (x, q_lora)
        self._multi_stream = enable_multi_stream
        self._options = (
            {"alt_streams": alt_streams, "q_lora_ready": q_lora_ready}
            if enable_multi_stream
            else {"skip_compressor": skip_compressor, "q_lora_quant": q_lora_quant}
        )

    def queries(self, backend: DeepseekV4AttnBackend) -> Queries:
        core = backend.forward_metadata.core_metadata
        metadata = backend.forward_metadata.indexer_metadata
        q, weights = self._prepare(backend, core.positions)
        queries = Queries(q, weights, metadata.compressed_seq_lens.view(-1), metadata.page_table)
        sizes = map(len, (queries.lengths, weights, core.c4_sparse_page_indices))
        return queries.rows(slice(min(sizes)))  # any may be padded

    def _prepare(
        self, backend: DeepseekV4AttnBackend, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """SGLang's own steps up to scoring: they store this batch's keys, and make q."""
        rows = min(map(len, (*self._inputs, positions)))
        x, q_lora = (part[:rows] for part in self._inputs)
        if len(self._inputs[1]) != rows and not self._multi_stream:
            self._options["q_lora_quant"] = None  # it was made from the padded rows
        prepare: Callable[..., tuple[torch.Tensor, torch.Tensor]] = (
            backend._forward_prepare_multi_stream
            if self._multi_stream
            else backend._forward_prepare_normal
        )
        q, weights = prepare(x, q_lora, self.indexer, positions[:rows], self.batch, **self._options)
        return q, weights.squeeze(2).float()
