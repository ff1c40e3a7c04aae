"""Ranks that read each other's host tiers, and go on stepping between two calls."""

import errno
import os
import signal
import threading
import time
from array import array
from types import SimpleNamespace

from sgl_dsv4_pools.hicache.node import fetcher, files, neighbours
from sgl_dsv4_pools.hicache.node.index import TierIndex
from sgl_dsv4_pools.testing.rigs import host_rank
from support.host_ranks import CheckedRank


class NodeRank(CheckedRank):
    def __init__(self, spec):
        super().__init__(spec)
        self._is_serving, self._stepper = threading.Event(), None

    def idle(self):
        """Step until `rouse`. The ranks of a TP group stop at the same step."""

        def step():
            while not any(self.everyones(self._is_serving.is_set())):
                self.step()
                time.sleep(0.002)

        self._is_serving.clear()
        self._stepper = threading.Thread(target=step, daemon=True)
        self._stepper.start()

    def rouse(self):
        self._is_serving.set()
        if self._stepper:
            self._stepper.join()
        self._stepper = None

    def everyones(self, value):
        return self.tier._ranks().all_gather_json(value)

    def turn(self, prompts):
        self.rouse()
        answers = self.ask(prompts)
        self.idle()
        return answers

    def salted(self, prompt, namespace):
        """The tokens that hit, for a request with a cache salt or a LoRA adapter."""
        plain = host_rank.Req
        host_rank.Req = lambda *args: plain(*args, **namespace)
        try:
            return sum(self.turn([prompt])[0][1][1:])
        finally:
            host_rank.Req = plain

    def churn(self, seconds, seed):
        """Other prompts, which take over the host tier's blocks."""
        self.rouse()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            seed += 1
            self.ask([array("q", [3 + seed % 1000, 3 + seed // 1000 % 1000] * 1200)])
        self.idle()

    def neighbours_met(self):
        leader = self.node.leader
        return leader and sum(each.is_live for each in leader.neighbourhood.neighbours)

    def hits_by_source(self):
        return {source.name.lower(): tokens for source, tokens in self.node.sources.tokens.items()}

    def set_author(self, name):
        self.author = name
        time.sleep(0.05)

    def set_load(self, load):
        self.node._load = lambda: fetcher.Load(**load)

    def pause_copies(self, seconds, signal_to=None):
        """Between the look at a neighbour's index and the read of its pages."""
        copy = self._copy = getattr(self, "_copy", neighbours.Neighbour.copy)

        def late(neighbour, reads):
            if signal_to:
                os.kill(signal_to[0], signal.Signals(signal_to[1]))
            time.sleep(seconds)
            return copy(neighbour, reads)

        neighbours.Neighbour.copy = late

    def trust_every_copy(self):
        TierIndex.is_unchanged = lambda *_: True

    def limit_folder(self, capacity_bytes):
        """As a tmpfs of this size reports its room."""

        def usage(path):
            taken = sum(file.stat().st_blocks * 512 for file in path.iterdir())
            return SimpleNamespace(free=capacity_bytes - taken)

        files.shutil = SimpleNamespace(disk_usage=usage)

    def fill_up_folder(self):
        """After the check for room, as another server could."""

        def allocate(descriptor, *span):
            if os.fstat(descriptor).st_nlink:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(descriptor, *span)

        real, os.posix_fallocate = os.posix_fallocate, allocate

    def announced(self):
        """The host pages that KV events name while they are held back, and after a request."""
        self.rouse()
        before = self.pages_by_events()[0][1]
        self._arrive([7] * 300)
        return before, self.pages_by_events()[0][1]

    def shut_down(self):
        self.rouse()
        self.stop()

    def move_to_host(self):
        self.rouse()
        self.evict_from_device()
        self.step()
        self.idle()

    def is_held_on_arrival(self, prompt):
        self.rouse()
        req = self._arrive(prompt)
        self.step()
        is_held = self.node.imports.holds(req)
        self.idle()
        return is_held

    def burst(self, prompt, count):
        """The most pages that are reserved at once, and each request's hit."""
        self.rouse()
        reqs, reserved = [self._arrive([*prompt, 5 + at]) for at in range(count)], []
        while not reserved or self.node.imports.held:
            self.step()
            reserved.append(sum(len(each.span) for each in self.node.imports.held.values()))
        hits = list(map(self._hit, reqs))
        self.idle()
        return max(reserved), hits

    def one_step(self, arrival=None):
        """The hit of the last arrival, or None while it is held."""
        self.rouse()
        if arrival:
            self._last = self._arrive(arrival)
        self.step()
        last = getattr(self, "_last", None)
        return self._hit(last) if last and not self.node.imports.holds(last) else None

    def lose_patience(self):
        for fetch in self.node.leader.fetcher._fetches.values():
            fetch.deadline = 1.0

    def only_take_over(self, plan, place):
        """As a server whose start ends after it has mapped the pages."""
        start, host_rank.NodeTier.start = host_rank.NodeTier.start, lambda *_, **__: None
        self.start(True, plan, 0, place)
        host_rank.NodeTier.start = start
        self.tier.copy.memory.bytes.fill_(7)
        self.tier.files.close()
        self.stop()

    def _arrive(self, prompt):
        req = host_rank.Req("probe", "", array("q", prompt), host_rank.SamplingParams())
        self.node.note_arrival(req)
        return req

    def _hit(self, req):
        req.init_next_round_input(self.cache)
        return req.prefix_len + req.host_hit_length

    def free_and_size(self):
        """Of the host tier, in blocks, once the tree has given up all that it can."""
        self.rouse()
        self.evict_from_device()
        self.cache.evict_host(1 << 30)
        blocks = self.cache.full_kv_pool_host.blocks
        return blocks.num_free, len(blocks.rows)

    def holds_nothing(self):
        self.rouse()
        for _ in range(3):
            self.step()
        return not (self.node.imports.held or self.node._loans)
