import random

import psutil

from sgl_dsv4_pools.device.host_memory import NAME
from sgl_dsv4_pools.testing.rigs.host_spec import HostSpec
from sgl_dsv4_pools.testing.rigs.process_object import Peer
from support import SMALL
from support.connectors import DEVICE, WITH_TESTS


def start_ranks(cleanup, folder, count=1, pages=24, swa_pages=12, shape=SMALL, **more):
    more = {"device": DEVICE, "world_size": count, "variables": WITH_TESTS} | more
    rank_class = more.pop("rank_class", "support.host_ranks:CheckedRank")
    meeting, ranks = folder / f"meeting{len(list(folder.iterdir()))}", []
    for rank in range(count):
        spec = HostSpec(shape, pages, swa_pages, meeting, rank=rank, **more)
        name = f"{meeting.name}-{rank}"
        ranks.append(Peer(name, rank_class, spec, folder))
        cleanup.callback(ranks[-1].stop)
    return ranks


def conversations(count, turns, first, more, seed=0):
    """Prompts of conversations that take turns."""
    rng = random.Random(seed)
    talks, prompts = [[] for _ in range(count)], []
    for turn in range(turns):
        for talk in talks:
            talk += [rng.randrange(3, 1024) for _ in range(more if turn else first)]
            prompts.append(list(talk))
    return prompts


def shared_bytes(pids):
    """The host copy's resident bytes over these processes, each page counted once."""
    maps = (each for pid in pids for each in psutil.Process(pid).memory_maps())
    return sum(each.pss for each in maps if NAME in each.path)
