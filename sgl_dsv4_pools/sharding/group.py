"""The ranks that share out one cache, and their collectives, each with a time limit."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from sgl_dsv4_pools.device.collectives import MAX_CAUSE_CHARS, RankGroup
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.sharding_library import Shards

MAX_TIMEOUT_S = 24 * 3600


class PeerError(RuntimeError):
    """A rank is dead, stalled or out of step. The group is of no further use."""


class ShardGroup(RankGroup):
    """`group` is a `torch.distributed` group of `shards.world` ranks; by default, all."""

    def __init__(
        self, shards: Shards, group: dist.ProcessGroup | None = None, timeout_s: float = 30
    ) -> None:
        if dist.get_world_size(group) != shards.world:
            raise ConfigError(
                f"the group has {dist.get_world_size(group)} ranks for {shards.world} shards"
            )
        if not 0 < timeout_s <= MAX_TIMEOUT_S:
            raise ConfigError(f"timeout_s must be above 0 and at most a day, got {timeout_s}")
        self.shards, self.rank, self.timeout_s = shards, dist.get_rank(group), timeout_s
        self._group = group or dist.group.WORLD
        self._on_gpu = "nccl" in dist.get_backend_config(group)
        self._failure: str | None = None
        self.require_same("the shards", repr(shards))

    def fail(self, cause: str) -> PeerError:
        """The error to raise, now and from every later call. The first cause is kept."""
        self._failure = self._failure or f"{cause}. Restart all {self.shards.world} ranks."
        return PeerError(self._failure)

    def require_alive(self) -> None:
        if self._failure:
            raise PeerError(self._failure)

    def require_same(self, what: str, ours: object) -> None:
        _require_equal(what, self.all_gather_json(ours))

    def require_same_sizes(self, what: str, *sizes: int) -> None:
        """Before a collective whose parts have these sizes: gloo aborts if they differ."""
        _require_equal(what, self.all_gather(torch.tensor(sizes)).tolist())

    def all_gather(self, ours: torch.Tensor) -> torch.Tensor:
        return self.all_to_all(ours.expand(self.shards.world, *ours.shape))

    def all_to_all(
        self, parts: torch.Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()
    ) -> torch.Tensor:
        """Along the first axis: in equal parts, or in parts of these lengths."""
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
            if is_capturing(ours):
                work.wait()  # with a timeout the host would block, which a capture forbids
            else:
                work.wait(options.timeout)
        except RuntimeError as error:
            cause = f"a rank has exited, or did not answer within {self.timeout_s:g} s"
            raise self.fail(f"{cause} ({_shortened(error)})") from error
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


def _require_equal(what: str, stated: Sequence[object]) -> None:
    for rank, theirs in enumerate(stated):
        if theirs != stated[0]:
            raise ConfigError(
                f"ranks disagree on {what}: {_shortened(stated[0])} on rank 0, "
                f"{_shortened(theirs)} on rank {rank}. Pass the same on all."
            )


def _shortened(value: object) -> str:
    return str(value)[:MAX_CAUSE_CHARS]
