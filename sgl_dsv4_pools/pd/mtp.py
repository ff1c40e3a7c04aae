"""What a request needs when decode speculates and its prefill does not."""

from functools import cached_property

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.disaggregation.transport.base import Copy
from sglang.srt.runtime_context import get_device

from sgl_dsv4_pools.compat.connectors import KVManager, StateIds
from sgl_dsv4_pools.device.tensors import page_rows
from sgl_dsv4_pools.pd.options import state_regions_of


def widened_state(prefill: KVManager, peer: str, ours: StateIds, theirs: StateIds) -> list[Copy]:
    """The state copies for a decode whose rings are a multiple of ours.

    A ring's row is `position % rows`. So our ring, repeated to fill theirs, puts every
    live position in its row, whatever the prompt's length.
    """
    args, info, copies = prefill.kv_args, prefill.decode_kv_args_table[peer], []
    for index, kind in enumerate(args.state_types):
        count = 0 if ours[index] is None else min(len(ours[index]), len(theirs[index]))
        if not count:
            continue
        # Both lists end at the last token; decode may keep a longer tail for its draft.
        source, target = (np.array(ids[index][-count:], np.int64) for ids in (ours, theirs))
        keys, their_sizes = prefill._local_keys.state[index], info.dst_state_item_lens[index]
        _, paired, _ = prefill.get_mla_kv_ptrs_with_pp(keys, list(range(len(their_sizes))), kind)
        for key, size, at in zip(keys, args.state_item_lens[index], paired, strict=True):
            ranges = [
                (first * size, second * their_sizes[at] + offset, size)
                for first, second in zip(source, target, strict=True)
                for offset in range(0, their_sizes[at], size)
            ]
            their_key = prefill._peers[peer].keys.state[index][at]
            copies.append(Copy(src=key, dst=their_key, ranges=np.array(ranges, np.uint64)))
    return copies


class DraftSWAPages:
    def __init__(self, decode: KVManager) -> None:
        self._decode = decode

    def clear(self, state_indices: StateIds) -> None:
        """Nothing is sent for these pages, and they hold an earlier request's records."""
        for at, buffers in self._by_component.items():
            for buffer in buffers:
                for page in state_indices[at]:
                    buffer[int(page)].zero_()

    @cached_property
    def _by_component(self) -> dict[int, list[torch.Tensor]]:
        args, device = self._decode.kv_args, torch.device(get_device().device)
        windows = [at for at, kind in enumerate(args.state_types) if kind == StateType.SWA]
        regions = state_regions_of(args)
        return {at: [page_rows(region, device) for region in regions[at]] for at in windows[1:]}
