"""A store gets fewer SWA pages than from stock SGLang, and still gives right hits to both."""

import pytest
from support.host import conversations, start_ranks
from support.storage import on_files

from sgl_dsv4_pools.geometry.host_budget import HostRequest
from sgl_dsv4_pools.geometry.model import ModelShape

# In chunks of 1,024 tokens, of which the last four and the one before them serve the tail.
(FIRST,) = conversations(1, 1, 9 * 1024 + 300, 0)
ENDINGS = conversations(3, 1, 300, 0, seed=1)


class Store:
    def __init__(self, cleanup, folder, *flags):
        files, variables = on_files(folder, "fast_file")
        more = {"flags": (*files, *flags), "variables": variables, "uses_storage": True}
        (self.rank,) = start_ranks(cleanup, folder, 1, 48, 24, ModelShape((4,)), **more)
        self._folder = folder / "store"

    def restart(self, ours):
        self.rank.call("start", ours, HostRequest(ratio=4) if ours else None)
        if ours:
            self.rank.call("end_the_trial")

    def ask(self, prompt):
        """Its digest and its hit. Then its pages are in the store under write-back too."""
        ((digest, served),) = self.rank.call("ask", [prompt])
        self.rank.call("evict_from_device")
        self.rank.call("finish_storing")
        return digest, served.from_device + served.from_host

    def after_restart(self, ours, prompt):
        self.restart(ours)
        return self.ask(prompt)

    def files(self, pool=""):
        return {file.name for file in self._folder.rglob("*.bin") if pool in file.name}

    def empty(self):
        for file in self._folder.rglob("*.bin"):
            file.unlink()


@pytest.mark.parametrize("write", ["write_through", "write_back"])
def test_fewer_swa_pages_and_the_same_hits_at_a_prompts_end(cleanup, tmp_path, write):
    store = Store(cleanup, tmp_path, "--hicache-write-policy", write)
    prompts = [FIRST, FIRST + ENDINGS[0], FIRST[:-4000] + ENDINGS[1]]
    wanted = [store.after_restart(False, prompt) for prompt in prompts]
    assert [hit for _, hit in wanted] == [0, 9472, 5120]
    store.empty()
    store.after_restart(False, FIRST)
    stocks, stock_swa = store.files(), store.files(".swa")
    for reader_is_ours in (False, True):
        store.empty()
        assert store.after_restart(True, FIRST) == wanted[0]
        assert len(store.files(".swa")) == len(store.files("c4_state")) == 6 < len(stock_swa)
        assert all(".swa" in name or "_state" in name for name in stocks ^ store.files())
        assert [store.after_restart(reader_is_ours, prompt) for prompt in prompts[1:]] == wanted[1:]


def test_small_turns_of_a_long_conversation_add_up_to_a_stored_page(cleanup, tmp_path):
    more = {"uses_storage": True, "copies_bytes": False}
    flags, more["variables"] = on_files(tmp_path, "fast_file")
    (rank,) = start_ranks(cleanup, tmp_path, 1, 300, 80, ModelShape((128,)), flags=flags, **more)
    turns = [([(1, pages)], 200) for pages in range(256, 263)]
    rank.call("start", True, HostRequest(ratio=4))
    rank.call("end_the_trial")
    rank.call("replay", turns[:6], 8192)
    # Three chunk ends (at 32k, 56k and 64k tokens), and the fourth turn's end.
    assert len(list(tmp_path.rglob("*.swa*.bin"))) == 4
    rank.call("start", True, HostRequest(ratio=4))
    assert rank.call("replay", turns[6:], 8192).from_host == 259 * 256


def test_a_fork_misses_once_and_its_loss_stops_the_skipping(cleanup, tmp_path):
    store = Store(cleanup, tmp_path)
    first, second, third = (FIRST[:3500] + ending for ending in ENDINGS)
    wanted, _ = store.after_restart(False, second)
    store.empty()
    store.after_restart(True, FIRST)
    assert store.after_restart(True, first)[1] == 0
    before = store.files(".swa")
    store.ask(FIRST[::-1])
    assert len(store.files(".swa") - before) == 2 * 9 + 1
    assert store.after_restart(True, second) == (wanted, 3328)
    assert store.after_restart(False, third)[1] == 3328


def test_a_new_rank_stores_all_and_a_fork_that_hits_keeps_it_so(cleanup, tmp_path):
    store = Store(cleanup, tmp_path)
    store.rank.call("start", True, HostRequest(ratio=4))
    store.ask(FIRST)
    assert len(store.files(".swa")) == 2 * 9 + 1
    assert store.ask(FIRST[:3500] + ENDINGS[0])[1] == 3072
    store.rank.call("end_the_trial")
    before = store.files(".swa")
    store.ask(FIRST[::-1])
    assert len(store.files(".swa") - before) == 2 * 9 + 1


def test_a_short_fork_from_a_skipped_page_gets_its_end_stored(cleanup, tmp_path):
    more = {"uses_storage": True, "copies_bytes": False}
    flags, more["variables"] = on_files(tmp_path, "fast_file")
    (rank,) = start_ranks(cleanup, tmp_path, 1, 400, 120, ModelShape((128,)), flags=flags, **more)
    fork = [(1, 224), (2, 1)]
    rank.call("start", True, HostRequest(ratio=4))
    for _ in range(2):  # so that the fork's loss does not stop the skipping
        rank.call("end_the_trial")
    rank.call("replay", [([(1, 328)], 100), (fork, 100)], 8192)
    rank.call("start", True, HostRequest(ratio=4))
    assert rank.call("replay", [(fork, 200)], 8192).from_host == 225 * 256


def test_a_prompts_end_is_stored_though_a_longer_prompt_passes_it(cleanup, tmp_path):
    store = Store(cleanup, tmp_path, "--hicache-write-policy", "write_back")
    store.restart(True)
    store.rank.call("ask", [FIRST[:2100]])
    store.rank.call("flush")  # as if the two had been admitted together
    store.ask(FIRST)
    assert store.after_restart(True, FIRST[:2100])[1] == 2048
