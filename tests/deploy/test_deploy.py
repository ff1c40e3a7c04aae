"""The files in `deploy/`. `tests/servers/test_fleet.py` holds their metrics to a real server's."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT
from support.commands import run
from support.dashboards import panel_queries, prometheus_rules


def promtool(*words):
    if not shutil.which("promtool"):
        pytest.skip("Prometheus's promtool is not installed")
    result = subprocess.run(["promtool", *words], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", ["kubernetes", "dynamo"])
def test_an_example_is_clean(name):
    result = run("check", "--strict", "--json", ROOT / "deploy" / f"{name}.yaml")
    assert (result.json["deployments"], result.json["findings"]) == (1, [])


def test_the_manifest_runs_the_image_that_the_dockerfile_builds():
    (tag,) = re.findall(r" -t (\S+)", (ROOT / "deploy" / "Dockerfile").read_text())
    assert set(re.findall(r"image: (\S+)", (ROOT / "deploy" / "dynamo.yaml").read_text())) == {tag}


def test_each_alert_fires_when_it_should():
    tests = Path(__file__).with_name("alerts-test.yaml")
    promtool("test", "rules", tests)
    alerts = [rule["alert"] for rule in prometheus_rules() if "alert" in rule]
    assert all(f"alertname: {alert}\n" in tests.read_text() for alert in alerts)


def test_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"q{at}", "expr": query} for at, query in enumerate(panel_queries())]
    (path := tmp_path / "rules.json").write_text(
        json.dumps({"groups": [{"name": "q", "rules": rules}]})
    )
    promtool("check", "rules", path)
