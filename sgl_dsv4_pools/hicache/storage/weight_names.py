"""A name for a server's weights after each update, which all its ranks reach alike.

A page depends on all ranks' weights: on their experts, and on the earlier pipeline stages.
"""

import hashlib
import json
import time
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist

from sgl_dsv4_pools.hicache.storage.checkpoint import Fingerprint

_ROW_WORDS = 4096
_WORD_BYTES = 8
# Any large odd numbers would mix well, but these are part of the names of stored pages.
_STRIDE, _MULTIPLIER, _SHIFT = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 29
_PATIENCE_S, _POLL_S = 60, 0.01


class WeightNames:
    """Versions count from 0. Each rank states facts of its own weights, and the name joins them.

    Stages and DP ranks take an update at different times, so a collective could deadlock.
    The facts go through the process group's key-value store, and no scheduler waits for them.
    """

    def __init__(self, world: dist.ProcessGroup | None) -> None:
        self._store = dist.HashStore() if world is None else world.get_group_store()
        self._rank: int = 0 if world is None else world.rank()
        self._num_ranks: int = 1 if world is None else world.size()
        self._facts_by_contents: dict[str, list[str]] = {}
        self._names: dict[int, str] = {}
        self.version, self._waits_until = -1, 0.0

    def loaded(self, contents: str, digests: Mapping[str, int], files: Fingerprint | None) -> None:
        """A whole checkpoint. It has the same name at any TP size, and on any GPU."""
        facts = [f"{layer}={digest}" for layer, digest in digests.items() if layer.isdecimal()]
        self._facts_by_contents[contents] = [*facts, files.digest] if files else facts
        self.changed(contents)

    def changed(self, contents: str) -> None:
        """In any other way. Weights that this rank has held before get their name back."""
        self.version, self._waits_until = self.version + 1, time.monotonic() + _PATIENCE_S
        facts = self._facts_by_contents.get(contents, [contents])
        self._store.set(self._key(self.version, self._rank), json.dumps(facts))

    def name(self, version: int, may_wait: bool) -> str | None:
        """None until every rank has that version. A request can come before the last one has."""
        if version not in self._names:
            keys = [self._key(version, rank) for rank in range(self._num_ranks)]
            while not self._store.check(keys):
                if not may_wait or time.monotonic() > self._waits_until:
                    return None
                time.sleep(_POLL_S)
            facts = {fact for key in keys for fact in json.loads(self._store.get(key))}
            self._names[version] = name_of(sorted(facts))
        return self._names[version]

    @staticmethod
    def _key(version: int, rank: int) -> str:
        return f"dsv4-pools/weights/{version}/{rank}"


def name_of(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def digest_contents(parameters: Iterable[tuple[str, torch.Tensor]], device_type: str) -> str:
    """Of every byte that this rank holds on its device. V4.1's tables on the host are too large."""
    held = {name: tensor for name, tensor in parameters if tensor.device.type == device_type}
    sums = [_checksum(tensor.detach()) for tensor in held.values()]
    return name_of(dict(zip(held, torch.stack(sums).tolist() if sums else [], strict=True)))


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """By row and by column, so that values that change places show. Sums need no scratch."""
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    data = tensor.permute(by_stride).contiguous().view(-1)
    data = data.as_strided(data.shape, (1,)).view(torch.uint8)  # one value may have any stride
    if data.storage_offset() % _WORD_BYTES:
        data = data.clone()
    whole = len(data) - len(data) % (_ROW_WORDS * _WORD_BYTES)
    words = data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
    sums = torch.cat((words.sum(0), words.sum(1), data[whole:].long()))
    mixed = (sums + torch.arange(len(sums), device=sums.device) * _STRIDE).mul_(_MULTIPLIER)
    return ((mixed ^ (mixed >> _SHIFT)) * _STRIDE).sum()
