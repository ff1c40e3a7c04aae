"""Real servers over a store, through weight updates and restarts."""

import json
import os
import random
import re
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from support import SMALL, release_folder
from support.connectors import DEVICE, eventually
from support.servers import ON, TWO_RANKS, holds_no_page

from sgl_dsv4_pools.hicache.storage.swa_policy import TRIAL_TOKENS
from sgl_dsv4_pools.testing.pair import generate_body, random_tokens
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import write_model

pytestmark = [
    pytest.mark.servers,
    pytest.mark.skipif(DEVICE == "cuda", reason="needs a device a rank"),
]

PROMPT, HIT = random_tokens(1500, random.Random(0)), 1280
STORING = [
    *("--enable-hierarchical-cache", "--hicache-ratio=4", "--load-format=safetensors"),
    *("--hicache-io-backend=direct", "--hicache-mem-layout=layer_first"),
    *("--hicache-storage-prefetch-policy=wait_complete", "--served-model-name=model"),
    *("--api-key=key", "--admin-api-key=key"),
]
ON_FILES = "--hicache-storage-backend=file"
SLOW = pytest.mark.slow


def checkpoint(folder, first_norm):
    """Only the first layer differs, so a later pipeline stage's own weights do not."""
    write_model(path := folder / f"model-{first_norm}", SMALL)
    gains = [first_norm, *[1.0] * (len(SMALL.ratios) - 1)]
    norms = {f"layers.{at}.input_layernorm.weight": gain for at, gain in enumerate(gains)}
    save_file({n: torch.full((8,), gain) for n, gain in norms.items()}, path / "model.safetensors")
    return str(path)


def serve(folder, model, *words):
    kinds = ("FILE", "NIXL")
    stores = [f"SGLANG_HICACHE_{kind}_BACKEND_STORAGE_DIR={folder / 'store'}" for kind in kinds]
    return Server("single", folder, [*STORING, *stores, f"--model-path={model}", *words])


def ask(server, prompt=PROMPT):
    """The prompt's cached tokens and its answer. Then its pages are only in the store."""
    wait_until_ready(server)
    reply = server.generate(generate_body(prompt), 60)
    assert eventually(lambda: holds_no_page(server), 30)
    return reply["meta_info"]["cached_tokens"], reply["output_ids"]


def assert_follows_updates(server, old, new):
    cached, answer = ask(server)
    assert (cached, ask(server)) == (0, (HIT, answer))
    for path, hits in ((new, [0, HIT]), (old, [HIT])):
        server.request("POST", "/update_weights_from_disk", json.dumps({"model_path": path}), 120)
        assert [ask(server) for _ in hits] == [(hit, answer) for hit in hits]


def test_two_stages_of_which_one_has_no_compressed_layer(tmp_path):
    old, new = checkpoint(tmp_path, 1.0), checkpoint(tmp_path, 2.0)
    stages = ("--pp-size=2", TWO_RANKS, "SGLANG_PP_LAYER_PARTITION=2,4")
    with serve(tmp_path, old, ON, ON_FILES, *stages) as server:
        assert_follows_updates(server, old, new)
        assert server.log.count("one copy a rank, placed") == 2
        assert len(re.findall("active: [^;]*sparse-swa", server.log)) == 2


@pytest.mark.slow
def test_fast_file_gets_fewer_swa_pages_unless_that_is_disabled(tmp_path):
    model, prompt = checkpoint(tmp_path, 1.0), random_tokens(7000, random.Random(1))
    words = ("--hicache-storage-backend=fast_file", "--chunked-prefill-size=512")
    words += ("--max-total-tokens=16384", "--context-length=8192")
    forks = [prompt[:1800] + random_tokens(300, random.Random(seed)) for seed in (2, 3)]
    runs, filler = [], random_tokens(8000, random.Random(4))
    for name, more in (("all", ["--dsv4-pools-disable=sparse-swa"]), ("sparse", [])):
        (folder := tmp_path / name).mkdir()
        with serve(folder, model, ON, *words, *more) as server:
            wait_until_ready(server)
            for _ in range(TRIAL_TOKENS // len(filler) + 1 if name == "sparse" else 0):
                server.generate(generate_body(filler, new_tokens=1), 60)
            assert eventually(partial(holds_no_page, server), 30)
            before = set(folder.rglob("*.swa*.bin"))
            replies = [ask(server, prompt)]
            num_swa_pages = len(set(folder.rglob("*.swa*.bin")) - before)
            replies += [ask(server, each) for each in (prompt, *forks)]
            assert "one copy a rank, placed" in server.log
        runs.append((num_swa_pages, *zip(*replies, strict=True)))
    (all_pages, all_hits, wanted), (sparse_pages, sparse_hits, answers) = runs
    assert (all_pages, all_hits) == (27, (0, 6912, 1792, 1792))
    assert (sparse_pages, sparse_hits, answers) == (10, (0, 6912, 0, 1792), wanted)


@pytest.mark.parametrize(
    ("release", "words"),
    [
        ("0.5.21", [ON_FILES]),
        pytest.param("0.5.23", [ON_FILES], marks=SLOW),
        pytest.param(None, [ON_FILES, "--hicache-host-memory-mode=buffer_only"], marks=SLOW),
        pytest.param(None, ["--hicache-storage-backend=nixl"], marks=SLOW),
    ],
    ids=["0.5.21", "0.5.23", "buffer_only", "nixl"],
)
def test_with_sglangs_own_pools(tmp_path, monkeypatch, release, words):
    if release:
        paths = [str(release_folder(release)), os.environ.get("PYTHONPATH", "")]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    old, new = checkpoint(tmp_path, 1.0), checkpoint(tmp_path, 2.0)
    with serve(tmp_path, old, ON, *words) as server:
        assert_follows_updates(server, old, new)
        assert "SGLang's own host pools" in server.log


@pytest.mark.slow
def test_restarts_at_other_sizes_and_stock_between(tmp_path):
    old, new = checkpoint(tmp_path, 1.0), checkpoint(tmp_path, 2.0)
    two = ("--tp-size=2", TWO_RANKS)
    for model, words, hit in [
        (old, [], 0),
        (old, [ON], HIT),
        (new, [ON, *two], 0),
        (new, [ON, *two, "--attn-dp-size=2"], HIT),
    ]:
        with serve(tmp_path, model, ON_FILES, *words) as server:
            assert ask(server)[0] == hit


@pytest.mark.slow
def test_a_backend_attached_at_run_time(tmp_path):
    old, new = checkpoint(tmp_path, 1.0), checkpoint(tmp_path, 2.0)
    with serve(tmp_path, old, ON, "--dsv4-pools-disable=host") as server:
        wait_until_ready(server)
        asked = json.dumps({"hicache_storage_backend": "file"})
        server.request("PUT", "/hicache/storage-backend", asked)
        assert_follows_updates(server, old, new)
