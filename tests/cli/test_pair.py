import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import SMALL, V41, release_folder
from support.surface import RELEASED, keys_of

from sgl_dsv4_pools.cli.main import main
from sgl_dsv4_pools.cli.pair import _startup_lines
from sgl_dsv4_pools.geometry.model import V41_FLASH, load_model
from sgl_dsv4_pools.testing.real.config import model_config, with_dspark
from sgl_dsv4_pools.testing.real.setup import NO_DECODER_REPLAY, asks_for_dspark, flags_for

COMMAND = [sys.executable, "-m", "sgl_dsv4_pools.cli", "pair", "--layers", "4", "--json"]


def run_pair(tmp_path, *words, release=None):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    if release:
        environment["PYTHONPATH"] = str(release_folder(release))
    run = subprocess.run([*COMMAND, *words], env=environment, capture_output=True, text=True)
    return run.returncode, json.loads(run.stdout)


@pytest.mark.servers
@pytest.mark.parametrize("release", [None, pytest.param("0.5.21", marks=pytest.mark.slow)])
def test_a_pair_answers_as_a_cold_server(tmp_path, release):
    code, report = run_pair(tmp_path, "--backend", "nixl", release=release)
    assert (code, report.get("error")) == (0, None)
    assert report["matched"] == report["requests"] == 25
    assert report["cached_tokens"] > report["host_cached_tokens"] == 0
    assert f"on SGLang {release or '1.0.1'}: active: pools" in report["startup"]["prefill"][1]
    missing = set(RELEASED["pair_keys"].split()) - keys_of(report)
    assert missing == ({"writes", "direct_bytes", "gathered_bytes"} if release else set())
    assert ("mapped_bytes" in report) == ("writes" in report)


@pytest.mark.slow
@pytest.mark.servers
def test_stock_0_5_21_has_the_fault(tmp_path):
    code, report = run_pair(tmp_path, "--stock", "--backend", "nixl", release="0.5.21")
    assert code == 1
    assert "page-count fault" in report["error"]


@pytest.mark.servers
@pytest.mark.parametrize(
    "number",
    [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)],
    ids=["ctrl-c", "kill"],
)
def test_no_process_outlives_the_command(tmp_path, number):
    command = psutil.Popen(COMMAND, env=os.environ | {"TMPDIR": str(tmp_path)})
    try:
        while len(started := command.children(recursive=True)) < 9:  # with grandchildren
            assert command.poll() is None
            time.sleep(0.2)
        command.send_signal(number)
        assert command.wait(30) in (130, -signal.SIGKILL)
    finally:
        if command.poll() is None:
            command.kill()
    _, left = psutil.wait_procs(started, timeout=60)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "flsh"], "no model at 'flsh'"),
        (["--layers", "44"], "the model has 43 layers"),
        (["--real", "--model", "v41-flash", "--layers", "41"], "the model has 40 layers"),
        (["--layers", "2"], "no compressed KV"),
        (["--prefill-args", "--x 'open"], "--prefill-args cannot be split"),
        (["--real", "--device", "cpu"], "needs a GPU"),
        (["--weights", "no-such-folder"], "is not a folder"),
        (["--weights", ".", "--layers", "4"], "Drop --model and --layers"),
    ],
)
def test_bad_input_exits_2_with_one_line(capsys, words, message):
    assert main(["pair", *words]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_several_ranks_are_reported_by_one_layout_and_one_list_of_features():
    lines = ["dsv4-pools layout: 6 KV entries", "dsv4-pools 0.1.0 on SGLang 1.0.1: active: pools"]
    log = "".join(f"[12:00:00 TP{rank}] {line}\n" for line in lines for rank in (0, 1))
    assert _startup_lines(log) == lines


@pytest.mark.parametrize(
    ("shape", "stages"), [(SMALL, 0), (with_dspark(SMALL), 3), (V41, 3), (V41_FLASH, 3)]
)
def test_a_seeded_checkpoint_has_its_shape_and_its_kind_of_draft(shape, stages):
    written = load_model(model_config(shape))
    assert (written, written.dspark_stages) == (shape, stages)


def test_only_a_v41_cut_off_among_its_ratio_2_layers_goes_without_decoder_replay():
    cut = [flags_for(V41_FLASH.first_layers(layers)) for layers in (6, 9, 22, 40)]
    assert cut == [[NO_DECODER_REPLAY], [], [], []]
    assert flags_for(SMALL) == []


def test_the_words_choose_the_draft():
    assert asks_for_dspark(["--speculative-algorithm", "DSPARK"])
    assert asks_for_dspark(["--speculative-algorithm=dspark"])
    assert not asks_for_dspark(["--speculative-algorithm", "EAGLE"])
