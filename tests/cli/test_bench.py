import json
import statistics

import pytest
from support.surface import RELEASED, keys_of

from sgl_dsv4_pools.bench.intervals import interval
from sgl_dsv4_pools.cli.main import main

MAPS = {"pool_pages": 99, "requests": [{"prefill": [[9, 2], [1, 1], [20, 3]], "decode": [[4, 6]]}]}


@pytest.mark.connectors
def test_transfer_prints_the_agreed_json(tmp_path, capsys):
    (maps := tmp_path / "maps.json").write_text("\ufeff" + json.dumps(MAPS))
    words = [
        "--backend",
        "mooncake",
        "--layers",
        "4",
        "--case",
        "aged-both",
        "--case",
        "contiguous",
    ]
    assert main(["bench", "transfer", "--json", "--maps", str(maps), *words]) == 0
    report = json.loads(capsys.readouterr().out)
    assert keys_of(report) == {*RELEASED["bench_keys"].split(), "cases.difference"}
    names = [case["name"] for case in report["cases"]]
    assert names == ["mooncake/aged-both", "mooncake/contiguous", "mooncake/raw-write"]
    assert all(case["verified"] for case in report["cases"])


@pytest.mark.slow
@pytest.mark.servers
def test_ttft_hits_the_tier_that_each_case_names(capsys):
    words = ["--backend=mooncake", "--layers=4", "--rounds=3", "--case=cached", "--case=host"]
    assert main(["bench", "ttft", "--json", "--case=throughput", *words]) == 0
    cases = [(c["name"], c["verified"]) for c in json.loads(capsys.readouterr().out)["cases"]]
    assert cases == [
        ("mooncake/cached-4k", True),
        ("mooncake/throughput", None),
        ("mooncake/host-4k", True),
    ]


def test_an_interval_holds_the_median_and_narrows_with_more_rounds():
    few, many = (interval([*range(11)] * repeats, statistics.median) for repeats in (1, 20))
    assert few[0] < many[0] <= 5 <= many[1] < few[1]


@pytest.mark.slow
@pytest.mark.connectors
def test_best_fit_lengthens_runs_on_the_public_traces(shared_data, capsys):
    trace = shared_data / "traces/agentic-80.tar.xz"
    assert main(["bench", "allocator", "--json", "--trace", str(trace)]) == 0
    run_length = json.loads(capsys.readouterr().out)["cases"][0]
    assert run_length["ours"] > 1.5 * run_length["baseline"]


@pytest.mark.slow
@pytest.mark.connectors
@pytest.mark.parametrize(
    ("bench", "case", "name", "gain"),
    [
        ("host", "tokens-per-gb", "tokens-per-gb/tp8", 10),
        ("sharding", "tokens-per-gpu", "tokens-per-gpu/w8", 5),
    ],
)
def test_the_capacity_benchmarks(capsys, bench, case, name, gain):
    assert main(["bench", bench, "--json", "--case", case]) == 0
    first = json.loads(capsys.readouterr().out)["cases"][0]
    assert first["name"] == name
    assert first["ours"] > gain * first["baseline"]


@pytest.mark.slow
@pytest.mark.connectors
def test_the_storage_benchmark(capsys):
    words = ["--case=storage", "--traffic=documents", "--requests=1500"]
    assert main(["bench", "host", "--json", *words]) == 0
    written, hit_rate = json.loads(capsys.readouterr().out)["cases"]
    assert 0 < written["ours"] < 0.9 * written["baseline"]
    assert hit_rate["ours"] > hit_rate["baseline"] - 1 > 0


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"prefill": [[1, 2]], "decode": [[1, 3]]}, "2 pages on prefill and 3 on decode"),
        ({"prefill": [[98, 5]], "decode": [[1, 5]]}, "a run's length must be"),
        ({"prefill": [[1, 2]], "decode": [[1, 1], [1, 1]]}, "none twice"),
        ({"prefill": [1, 2]}, "is not a page map"),
    ],
)
def test_bad_maps_exit_2(tmp_path, capsys, request_, message):
    (maps := tmp_path / "maps.json").write_text(json.dumps(MAPS | {"requests": [request_]}))
    assert main(["bench", "transfer", "--maps", str(maps)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "{}", "is not a trace"),
        ("a.tar", "x", "tar archive"),
        ("a.json", '{"requests": []}', "no request"),
    ],
)
def test_bad_traces_exit_2(tmp_path, capsys, name, text, message):
    (tmp_path / name).write_text(text)
    assert main(["bench", "allocator", "--trace", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err


def test_an_unknown_rdma_device_exits_2(capsys):
    assert main(["bench", "transfer", "--rdma-device", "mlx9_9"]) == 2
    assert "there is no RDMA device 'mlx9_9' here" in capsys.readouterr().err
