"""In the process of an `Engine`, as under Dynamo: let the schedulers write their caches out.

`launch_server` asks them to exit and waits. `Engine.shutdown` just kills them.
"""

import atexit

import zmq
from sglang.srt.managers.io_struct import ShutdownReq, sock_send
from sglang.srt.managers.tokenizer_manager import (
    collect_scheduler_processes,
    wait_for_schedulers_to_exit,
)

from sgl_dsv4_pools.compat.api_check import apply_hook
from sgl_dsv4_pools.compat.node import Engine, StoppingTokenizer


def stop_schedulers_gently(tokenizer: StoppingTokenizer) -> None:
    def stop(*_: object) -> None:
        watchdog = tokenizer._subprocess_watchdog
        if watchdog is None or not collect_scheduler_processes():  # not theirs to stop, or stopped
            return
        tokenizer.gracefully_exit = True
        watchdog.stop()
        # A blocking view of the socket, as the event loop may be gone.
        socket: zmq.Socket[bytes] = zmq.Socket.shadow(tokenizer.send_to_scheduler)
        if socket.poll(0, zmq.POLLOUT):
            sock_send(socket, ShutdownReq())
            wait_for_schedulers_to_exit()

    apply_hook(Engine.shutdown, "BEFORE", stop)
    atexit.register(stop)  # it runs before the engine's own, which was bound without our hook
