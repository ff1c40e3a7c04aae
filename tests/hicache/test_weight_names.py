import json
from threading import Timer
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file
from support.connectors import DEVICE

from sgl_dsv4_pools.hicache.storage.checkpoint import fingerprint
from sgl_dsv4_pools.hicache.storage.weight_names import WeightNames, digest_contents


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return {f"layers.0.experts.{at}.w1": torch.randn(300, 100).bfloat16() for at in range(4)}


def saved(folder, weights, num_files=1):
    folder.mkdir(parents=True)
    places = {name: f"{at % num_files}.safetensors" for at, name in enumerate(weights)}
    for file in set(places.values()):
        save_file(
            {n: w for n, w in weights.items() if places[n] == file}, folder / file, {"a": file}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return str(folder)


def test_a_checkpoint_is_known_by_its_tensors_however_they_are_filed(tmp_path, weights):
    first = fingerprint(saved(tmp_path / "a", weights))
    assert fingerprint(saved(tmp_path / "b", weights, num_files=3)) == first
    repository = tmp_path / "cache" / "models--some--model"
    saved(repository / "snapshots" / "abc", weights)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    assert fingerprint("some/model", None, str(tmp_path / "cache")) == first
    weights["layers.0.experts.2.w1"] *= 1.01
    assert fingerprint(saved(tmp_path / "c", weights)).digest != first.digest


def test_files_that_cannot_be_read_give_no_fingerprint(tmp_path):
    assert fingerprint(str(tmp_path)) is fingerprint("s3://bucket/model") is None
    for content in (b"", b"\xff" * 20, b"\2\0\0\0\0\0\0\0[]"):
        (tmp_path / "model.safetensors").write_bytes(content)
        assert fingerprint(str(tmp_path)) is None


def test_any_change_of_the_weights_in_memory_shows(weights):
    odd = [
        torch.ones(()),
        torch.ones(0, 3),
        torch.ones(9, dtype=torch.uint8)[1:],
        torch.ones(4)[::4],
    ]
    odd += [torch.ones(300, 200).T, torch.ones(5).to(torch.float8_e4m3fn)]
    weights |= {str(at): tensor for at, tensor in enumerate(odd)}
    weights = {name: tensor.to(DEVICE) for name, tensor in weights.items()}
    seen, expert = [digest_contents(weights.items(), DEVICE)], weights["layers.0.experts.1.w1"]
    assert digest_contents(((n, w.clone()) for n, w in weights.items()), DEVICE) == seen[0]
    for rows, columns in (([0, 0], [0, 4]), ([0, 163], [0, 84]), ([299, 299], [0, 1])):
        expert[rows, columns] = expert[rows[::-1], columns[::-1]]
        seen.append(digest_contents(weights.items(), DEVICE))
    assert len(set(seen)) == len(seen)


def test_a_lookup_waits_for_the_stage_that_updates_later():
    store = torch.distributed.HashStore()
    first, last = (
        WeightNames(Mock(get_group_store=lambda: store, rank=lambda at=at: at, size=lambda: 2))
        for at in range(2)
    )
    first.changed("first")
    assert first.name(0, may_wait=False) is None
    Timer(0.05, last.changed, ["last"]).start()
    assert first.name(0, may_wait=True) == last.name(0, may_wait=False) is not None
