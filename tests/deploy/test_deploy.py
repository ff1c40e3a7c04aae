"""The files in `deploy/`. `tests/servers/test_fleet.py` holds their metrics to a real server's."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from support import ROOT
from support.commands import run


def promtool(*words):
    if not shutil.which("promtool"):
        pytest.skip("Prometheus's promtool is not installed")
    result = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("name", "release"), [("kubernetes", "1.0.1"), ("dynamo", "0.5.21")])
def test_an_example_is_clean(name, release):
    path = ROOT / "deploy" / f"{name}.yaml"
    result = run("check", "--strict", "--json", "--sglang", release, path)
    assert (result.json["deployments"], result.json["findings"]) == (1, [])


def test_each_alert_fires_when_it_should():
    tests = Path(__file__).with_name("alerts-test.yaml")
    promtool("test", "rules", tests)
    (group,) = yaml.safe_load((ROOT / "deploy" / "alerts.yaml").read_text())["groups"]
    assert all(f"alertname: {rule['alert']}\n" in tests.read_text() for rule in group["rules"])


def test_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((ROOT / "deploy" / "grafana.json").read_text())["panels"]
    rules = [{"record": f"q{p['id']}", "expr": t["expr"]} for p in panels for t in p["targets"]]
    (path := tmp_path / "rules.json").write_text(
        json.dumps({"groups": [{"name": "q", "rules": rules}]})
    )
    promtool("check", "rules", path)
