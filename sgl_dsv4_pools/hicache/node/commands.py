"""What the first of a TP group's ranks decides in a step, and all of them then do.

The ranks' trees must stay equal, but each would see the neighbours at another moment.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class Action(IntEnum):
    HOLD = 1  # keep a request that has just arrived out of the batches
    RESERVE = 2  # host blocks for its pages from `first` up to `second`
    COMMIT = 3  # put those into the tree. `first` is their source.
    RELEASE = 4  # let it go without them
    LEND = 5  # back up the prefix that ends with the node `first`, and keep it in the host tier
    TAKE_BACK = 6


class Command(NamedTuple):
    action: Action
    number: int  # of the request, or of a neighbour's ask
    first: int = 0
    second: int = 0


class Mailbox:
    """In shared memory. The first rank can be one step ahead, so steps take turns in two boxes."""

    def __init__(self, boxes: npt.NDArray[np.int64]) -> None:
        self._boxes, self._turn = boxes, 0

    def post(self, commands: list[Command]) -> None:
        box = self._boxes[self._turn]
        if commands:
            box[1 : 1 + len(commands)] = commands
        box[0, 0] = len(commands)

    def collect(self) -> list[Command]:
        box, self._turn = self._boxes[self._turn], 1 - self._turn
        return [Command(Action(row[0]), *row[1:]) for row in box[1 : 1 + box[0, 0]].tolist()]
