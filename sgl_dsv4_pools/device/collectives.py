"""Small values between a server's ranks, as JSON: torch's own way would pickle them."""

import json
from typing import Any

import torch
import torch.distributed as dist


def exchange_json(group: Any, value: object) -> list[Any]:
    """Every rank's value. `group` is a gloo group, or None for a lone rank."""
    if group is None:
        return [value]
    text = json.dumps(value).encode()
    longest = torch.tensor(len(text))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    mine = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group=group)
    return [json.loads(message.numpy().tobytes()) for message in everyone]
