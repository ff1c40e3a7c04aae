"""Digests of the loaded weights that write the cache. Every TP rank holds these whole.

GPUs rescale and reorder quantized weights as they load them, so those count in two ways: by
how many are negative, which survives that, and by value where their scales are plain.
"""

import logging
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.compat.feature import Feature
from sgl_dsv4_pools.compat.server import SchedulerWeightUpdaterManager
from sgl_dsv4_pools.protocol.weights import WeightDigests

logger = logging.getLogger(__name__)

_WRITES_CACHE = re.compile(
    r"(?:^|\.)layers\.(\d+)\.(?:input_layernorm|self_attn\."
    r"(?:wqkv_a|wq_a|wkv|kv_norm|compressor|indexer\.compressor|indexer\.(wk|k_norm)))\.(?!.*scale)"
)
_SCALE_BLOCK = 128
_PIECE_VALUES = 1 << 19  # bounds the scratch to about 16 MiB


class WeightsCheck(Feature):
    def hooks(self) -> Iterator[Hook]:
        yield SchedulerWeightUpdaterManager.update_weights_from_disk, "AFTER", self._digest
        yield SchedulerWeightUpdaterManager.update_weights_from_ipc, "AFTER", self._digest
        yield SchedulerWeightUpdaterManager.end_weight_update, "AFTER", self._digest

    def start(self) -> None:
        began = time.perf_counter()
        self._digest()
        num_layers = sum(map(str.isdecimal, self.context.weights))
        seconds = time.perf_counter() - began
        logger.info("dsv4-pools weights: digests of %d layers, in %.2f s", num_layers, seconds)

    def _digest(self, *_: object, **__: object) -> None:
        updater: SchedulerWeightUpdaterManager = self.context.scheduler.weight_updater
        if "weights" not in updater.offload_tags:  # else they are not in memory
            model = updater.tp_worker.model_runner.model
            self.context.weights = digest_weights(model.named_parameters())


def digest_weights(parameters: Iterable[tuple[str, torch.Tensor]]) -> WeightDigests:
    """Each digest is a sum over rows, so it is the same whether or not projections are fused."""
    named, sums = dict(parameters), defaultdict[str, list[torch.Tensor]](list)
    unscaled = set()
    for name, weight in named.items():
        if not (match := _WRITES_CACHE.search(name)) or weight.is_meta or not weight.numel():
            continue
        # V4.1's index keys are a part of their own, which a peer may leave unstated.
        layer, weight = f"{match[1]}/keys" if match[2] else match[1], weight.detach()
        rows = weight.reshape(-1, weight.shape[-1])
        height = max(_PIECE_VALUES // rows.shape[1] // _SCALE_BLOCK, 1) * _SCALE_BLOCK
        if weight.is_floating_point() and weight.element_size() > 1:
            sums[layer] += [_sum_of_rows(piece) for piece in rows.split(height)]
            continue
        sums[layer] += [
            (piece.view(torch.int8) < 0).sum() for piece in rows.contiguous().split(height)
        ]
        scales = named.get(f"{name}_scale_inv")
        if scales is None or not _is_plain(scales, rows):
            unscaled.add(f"{layer}/values")
            continue
        for piece, some in zip(
            rows.split(height), scales.split(height // _SCALE_BLOCK), strict=True
        ):
            blocks = piece.float().view(len(some), _SCALE_BLOCK, -1, _SCALE_BLOCK)
            values = blocks * some.detach()[:, None, :, None]
            sums[f"{layer}/values"].append(_sum_of_rows(values.view(piece.shape)))
    totals = {name: sum(parts) for name, parts in sums.items() if name not in unscaled}
    return {name: zlib.crc32(str(int(total)).encode()) for name, total in totals.items()}


def _is_plain(scales: torch.Tensor, rows: torch.Tensor) -> bool:
    covered = tuple(side * _SCALE_BLOCK for side in scales.shape)
    return scales.dtype == torch.float32 and covered == tuple(rows.shape)


def _sum_of_rows(rows: torch.Tensor) -> torch.Tensor:
    """Integer arithmetic, which gives the same in any order."""
    bits = rows.float().contiguous().view(torch.int32).long()
    columns = torch.arange(1, 2 * rows.shape[1], 2, device=rows.device) * 0x2545F4914F6CDD1D
    by_row = (bits * (columns ^ columns >> 31 | 1)).sum(1)
    return ((by_row ^ by_row >> 29) * 0x5851F42D4C957F2D).sum()
