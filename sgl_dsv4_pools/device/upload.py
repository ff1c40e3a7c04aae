"""A few numbers for the kernels of one stream, sent without torch's allocators."""

import torch

from sgl_dsv4_pools.device import ipc

# CUDA takes this much pageable memory into the command itself, and so does not wait for the stream.
_INLINE_BYTES = 64 << 10


class Upload:
    """Each call overwrites the last one's numbers, behind the kernels that read them."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._make_room(_INLINE_BYTES)

    def __call__(self, numbers: bytes) -> int:
        """Returns their address on the GPU."""
        if len(numbers) > self.device_bytes:
            self._make_room(2 * len(numbers))
        for at in range(0, len(numbers), _INLINE_BYTES):
            part = numbers[at : at + _INLINE_BYTES]
            stream = self._stream.cuda_stream
            ipc.call("cuMemcpyHtoDAsync", self._address + at, part, len(part), stream)
        return self._address

    def _make_room(self, size: int) -> None:
        with torch.cuda.stream(self._stream):
            self._room = torch.empty(size, dtype=torch.uint8, device=self._stream.device)
        self._address, self.device_bytes = self._room.data_ptr(), size
