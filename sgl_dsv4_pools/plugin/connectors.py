"""SGLang's connector classes with our features mixed in. SGLang 1.0 and later."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel, get_spec

from sgl_dsv4_pools.pairing.backends import MooncakePairing, NixlPairing
from sgl_dsv4_pools.pairing.base import PairingOptions
from sgl_dsv4_pools.pairing.receiver import PairedReceiver
from sgl_dsv4_pools.protocol.description import NO_SPECULATION, Description
from sgl_dsv4_pools.transfer.manager import HandoffOptions
from sgl_dsv4_pools.transfer.mooncake import MooncakeManager
from sgl_dsv4_pools.transfer.nixl import NixlManager

# SGLang calls the constructors, so our options travel on the classes.


def with_handoff(backend: str, staging_bytes: int, metric_labels: Mapping[str, str]) -> type:
    manager = NixlManager if backend == "nixl" else MooncakeManager
    options = HandoffOptions(staging_bytes, metric_labels)
    return type(manager.__name__, (manager,), {"options": options})


def with_pairing(
    manager: type, backend: str, pool: Any, on_dead_thread: Callable[[], None]
) -> type:
    pairing = NixlPairing if backend == "nixl" else MooncakePairing
    options = PairingOptions(pool.layout, describe(pool, backend), on_dead_thread)
    return type(manager.__name__, (pairing, manager), {"pairing": options})


@cache  # SGLang asks once a request
def paired_receiver(receiver: type) -> type:
    return type(receiver.__name__, (PairedReceiver, receiver), {})


def describe(pool: Any, backend: str) -> Description:
    algorithm = get_spec().speculative_algorithm
    all_cp_ranks_send = envs.SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER.get()
    return Description.of(
        pool.layout,
        backend=backend,
        speculation=algorithm.upper().replace("NEXTN", "EAGLE") if algorithm else NO_SPECULATION,
        page_size=pool.page_size,
        sliding_window=pool.sliding_window,
        window_by_request=pool.request_window is not None,
        cp_shards=get_parallel().attn_cp_size > 1 and all_cp_ranks_send,
    )
