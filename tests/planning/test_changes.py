"""The changes that `plan FILE` prints must be safe to apply to the letter."""

import pytest
import yaml
from support.commands import run

ENABLE, RADIX = "--enable-dsv4-pools", "--disaggregation-decode-enable-radix-cache"
SERVE = "sglang serve --model-path deepseek-ai/DeepSeek-V4-Flash --tp 4"
MODE = "--disaggregation-mode"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def planned(content, *words, name="f.yaml"):
        text = content if isinstance(content, str) else yaml.safe_dump(content)
        (tmp_path / name).write_text(text)
        result = run("plan", "--json", name, "--tokens", "1M", "--concurrency", 1, *words)
        assert result.status == 0, result
        return result.json

    return planned


def sections(result, line):
    return [c["section"] for c in result["decision"]["changes"] if c["line"] == line]


def workers(result):
    return [group["workers"] for group in result["decision"]["workers"]]


def recipe(container="lmsysorg/sglang:v1.0.1", frontend="sglang", **resources):
    return {
        "model": {"path": "deepseek-v4-flash", "container": container},
        "frontend": {"type": frontend},
        "resources": resources,
        "backend": {"sglang_config": {"prefill": {"tp-size": 4}, "decode": {"tp-size": 4}}},
    }


def deployment(name, replicas, command, namespace="prod", image="lmsysorg/sglang:v1.0.1"):
    pod = {"containers": [{"image": image, "command": command}]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {"replicas": replicas, "template": {"spec": pod}},
    }


def test_services_that_share_an_anchor_keep_their_own_changes_and_replicas(plan):
    result = plan(f"""
x-server: &server
  entrypoint: [{", ".join(SERVE.split())}]
services:
  one: {{<<: *server, deploy: {{replicas: 4}}, command: [{MODE}, prefill]}}
  two: {{<<: *server, deploy: {{replicas: 2}}, command: [{MODE}, decode]}}
""")
    assert workers(result) == [4, 2]
    assert sections(result, f"- {RADIX}") == ["services.two.command"]


def test_the_replicas_of_a_mounted_script_are_its_services(plan, tmp_path):
    (tmp_path / "run.sh").write_text(f"{SERVE} {MODE} $1")
    services = {
        role: {"command": ["bash", "/run.sh", role], "volumes": ["./run.sh:/run.sh"], "scale": n}
        for role, n in (("prefill", 6), ("decode", 3))
    }
    assert workers(plan({"services": services})) == [6, 3]
