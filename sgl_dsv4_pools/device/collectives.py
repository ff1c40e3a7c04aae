"""Sharing small values between ranks, and agreeing on a failure."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

MAX_CAUSE_CHARS = 200  # of another error's text, where one of our messages quotes it


class RankGroup(ABC):
    """Every rank calls these methods in the same order."""

    @abstractmethod
    def all_gather(self, ours: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked. All must have one shape."""

    def all_gather_json(self, value: object) -> list[Any]:
        """Every rank's value. torch's own `all_gather_object` would unpickle a peer's bytes."""
        text = json.dumps(value).encode()
        longest = int(self.all_gather(torch.tensor([len(text)])).max())
        padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
        return [json.loads(theirs.numpy().tobytes()) for theirs in self.all_gather(padded)]

    def wait_for_all(self) -> None:
        self.all_gather_json(None)

    def first_of(self, reason: str | None) -> str | None:
        """The reason of the first rank that has one."""
        return next(filter(None, self.all_gather_json(reason)), None)

    def attempt(self, step: Callable[[], object]) -> str | None:
        """Run a step on every rank. All learn of the first failure, so that none waits alone."""
        cause = None
        try:
            step()
        except (OSError, RuntimeError, ImportError) as error:
            cause = ascii(str(error))[1:-1][:MAX_CAUSE_CHARS]  # one line, without the quotes
        for rank, theirs in enumerate(self.all_gather_json(cause)):
            if theirs is not None:
                return f"rank {rank}: {theirs}"
        return None


@dataclass(frozen=True)
class GlooGroup(RankGroup):
    world: dist.ProcessGroup | None = None  # None for a lone rank

    @property
    def index(self) -> int:
        return 0 if self.world is None else dist.get_rank(self.world)

    def all_gather(self, ours: torch.Tensor) -> torch.Tensor:
        if self.world is None:
            return ours[None]
        every = [torch.empty_like(ours) for _ in range(dist.get_world_size(self.world))]
        dist.all_gather(every, ours, group=self.world)
        return torch.stack(every)

    def all_gather_json(self, value: object) -> list[Any]:
        return [value] if self.world is None else super().all_gather_json(value)
