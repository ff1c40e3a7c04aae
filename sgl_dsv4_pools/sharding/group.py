"""The ranks that share out one cache, and their collectives, each with a time limit."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.sharding_library import Shards

_MAX_TIMEOUT_S = 86400


class PeerError(RuntimeError):
    """A rank is dead, stalled or out of step. The group is of no further use."""


class ShardGroup:
    """`group` is a `torch.distributed` group of `shards.world` ranks; by default, all."""

    def __init__(self, shards: Shards, group: Any = None, timeout_s: float = 30) -> None:
        if dist.get_world_size(group) != shards.world:
            raise ConfigError(
                f"the group has {dist.get_world_size(group)} ranks for {shards.world} shards"
            )
        if not 0 < timeout_s <= _MAX_TIMEOUT_S:
            raise ConfigError(f"timeout_s must be above 0 and at most a day, got {timeout_s}")
        self.shards, self.rank, self.timeout_s = shards, dist.get_rank(group), timeout_s
        self._group = group or dist.group.WORLD
        self._on_gpu = "nccl" in dist.get_backend_config(group)
        self._failure: str | None = None
        self.require_same("the shards", repr(shards))

    def fail(self, cause: str) -> PeerError:
        self._failure = self._failure or f"{cause}. Restart all {self.shards.world} ranks."
        return PeerError(self._failure)

    def require_alive(self) -> None:
        if self._failure:
            raise PeerError(self._failure)

    def require_same(self, what: str, ours: Any) -> None:
        _require_equal(what, self.gather_json(ours))

    def require_same_sizes(self, what: str, *sizes: int) -> None:
        """Before a collective whose parts have these sizes: gloo aborts if they differ."""
        _require_equal(what, self.gather(torch.tensor(sizes)).tolist())

    def gather_json(self, value: Any) -> list[Any]:
        """JSON, as torch's own exchange of objects would unpickle a peer's bytes."""
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        sizes = self.gather(torch.tensor(len(data))).tolist()
        every = self.swap(data.repeat(len(sizes)), [len(data)] * len(sizes), sizes)
        return [json.loads(part.numpy().tobytes()) for part in every.split(sizes)]

    def gather(self, ours: torch.Tensor) -> torch.Tensor:
        return self.swap(ours.expand(self.shards.world, *ours.shape))

    def swap(
        self, parts: torch.Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()
    ) -> torch.Tensor:
        """All to all along the first axis: in equal parts, or in parts of these lengths."""
        self.require_alive()
        if self.shards.world == 1:
            return parts
        if is_capturing(parts) and not self._on_gpu:
            raise ConfigError("a CUDA graph can hold this group's collectives only over NCCL")
        ours = parts.to("cuda" if self._on_gpu else "cpu").contiguous()
        theirs = ours.new_empty((sum(received) if received else len(ours), *ours.shape[1:]))
        options = dist.AllToAllOptions()
        options.timeout = timedelta(seconds=self.timeout_s)
        try:
            work = self._group.alltoall_base(theirs, ours, list(received), list(sent), options)
            work.wait(*() if is_capturing(ours) else [options.timeout])
        except RuntimeError as error:
            cause = f"a rank has exited, or did not answer within {self.timeout_s:g} s"
            raise self.fail(f"{cause} ({str(error)[:200]})") from error
        return theirs.to(parts.device)


def is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def require_current_device(tensor: torch.Tensor) -> None:
    """Kernels and collectives run on the current device, wherever their tensors are."""
    if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
        raise ConfigError(
            f"the pages are on {tensor.device}, but the current device is "
            f"{torch.cuda.current_device()}. Call torch.cuda.set_device({tensor.device.index})."
        )


def _require_equal(what: str, stated: Sequence[Any]) -> None:
    for rank, theirs in enumerate(stated):
        if theirs != stated[0]:
            raise ConfigError(
                f"ranks disagree on {what}: {str(stated[0])[:200]} on rank 0, "
                f"{str(theirs)[:200]} on rank {rank}. Pass the same on all."
            )
