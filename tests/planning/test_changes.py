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


def test_a_line_that_starts_both_roles_says_whom_each_change_is_for(plan):
    result = plan(f"{SERVE} {MODE} $1", "--host-gb", 100, name="run.sh")
    assert sections(result, ENABLE) == ["the command at run.sh:1"]
    (radix,), (size,) = sections(result, RADIX), sections(result, "--hicache-size 100")
    assert "for decode only. The same text also starts prefill" in radix
    assert "for prefill only. The same text also starts decode" in size


def test_so_does_an_anchor(plan):
    result = plan(f"""
x-server: &server
  command: sh -c '{SERVE} {MODE} $$ROLE'
services:
  one: {{<<: *server, environment: {{ROLE: prefill}}}}
  two: {{<<: *server, environment: {{ROLE: decode}}}}
""")
    assert sections(result, ENABLE) == ["x-server.command"]
    assert sections(result, RADIX)[0].startswith("x-server.command, for decode only")
    roles = "    prefill: &both {tp-size: 4}\n    decode: {<<: *both, attn-dp-size: 4}"
    text = f"model: deepseek-v4-flash\nbackend:\n  sglang_config:\n{roles}"
    (size,) = sections(plan(text, "--host-gb", 100), "hicache-size: 100")
    assert "for prefill only" in size


def test_each_command_gets_the_successor_of_a_flag_in_a_shared_variable(plan):
    script = f"A='--cuda-graph-max-bs 8'\n{SERVE} $A {MODE} prefill &\n{SERVE} $A {MODE} decode"
    result = plan(script, name="run.sh")
    assert len(sections(result, "--cuda-graph-max-bs 8")) == 1
    assert len(sections(result, "--cuda-graph-max-bs-decode 8")) == 2


def test_a_flag_is_no_item_after_a_shells_command(plan):
    result = plan({"services": {"one": {"command": ["bash", "--login", "-c", SERVE]}}})
    assert [change["line"] for change in result["decision"]["changes"]] == [ENABLE]


@pytest.mark.parametrize("own", [{}, {"cuda-graph-max-bs": 4}])
def test_a_variants_changes_leave_base_alone(plan, own):
    base = recipe()
    base["backend"]["sglang_config"]["decode"]["cuda-graph-max-bs"] = 8
    chosen = {"backend": {"sglang_config": {"decode": own}}}
    result = plan({"base": base, "override_a": chosen, "override_b": {}})
    assert all(c["section"].startswith("override_a.") for c in result["decision"]["changes"])
    assert sections(result, "cuda-graph-max-bs: null") == [
        "override_a.backend.sglang_config.decode"
    ]


@pytest.mark.parametrize(("old", "new"), [("1.7.0", "1.7.0"), ("1.2.0", "1.6.1")])
def test_a_new_image_keeps_dynamos_version_or_says_that_it_does_not(plan, old, new):
    document = recipe(f"nvcr.io/nvidia/ai-dynamo/sglang-runtime:{old}", "dynamo")
    document["frontend"]["args"] = {"dyn-chat-processor": "sglang"}
    decision = plan(document, "--sglang", "1.0.1")["decision"]
    added = decision["changes"][1]
    assert (f":{new}-sglang1.0.1" in added["line"], old in added["reason"]) == (True, True)
    assert f"under Dynamo {new}" in decision["runtime"]
    assert "Drop --dyn-chat-processor" in decision["errors_left"][0]


def test_a_private_image_stays(plan):
    decision = plan(recipe("registry.example/worker:2027.01", "dynamo"))["decision"]
    assert {change["action"] for change in decision["changes"]} == {"add"}
    assert "worker:2027.01 must have SGLang 1.0.1" in decision["by_hand"][0]


def test_the_advice_suits_a_decode_that_allocates_late(plan):
    late = f"{SERVE} --disaggregation-decode-allocation-policy prefill_complete {MODE}"
    result = plan(f"{late} prefill &\n{late} decode", "--host-gb", 100, name="run.sh")
    assert (sections(result, RADIX), result["decision"]["errors_left"]) == ([], [])
    assert sections(result, "--hicache-write-policy write_back") == ["the command at run.sh:1"]


def test_unrelated_and_stopped_deployments_are_no_part_of_the_fleet(plan):
    documents = [
        deployment("stopped", 0, SERVE.split()),
        deployment("main", 2, SERVE.split()),
        deployment("main", 3, SERVE.split(), namespace="staging"),
        deployment("old", 5, SERVE.split(), image="lmsysorg/sglang:v0.5.21"),
    ]
    result = plan(yaml.safe_dump_all(documents))
    assert workers(result) == [2]
    (section,) = sections(result, f"- {ENABLE}")
    assert section.endswith("of the Deployment main in prod")


@pytest.mark.parametrize(
    ("content", "sharing"),
    [
        (recipe(prefill_nodes=2, prefill_workers=4), 2),
        (f"for i in 1 2 3 4; do {SERVE} --tp 2 --port 300$i & done", 4),
        (deployment("main", 2, SERVE.split()), 1),
    ],
)
def test_the_workers_on_a_node_share_its_memory(plan, content, sharing):
    result = plan(content, "--node-dram", "1TB", name="run.sh" if sharing == 4 else "f.yaml")
    decision = result["decision"]
    on_node = sharing * decision["workers"][0]["gpus"] * result["host_gb_per_rank"]
    assert on_node == 800
    for size in (result["host_bytes_per_node"], decision["figures"]["planned"]["host_node_bytes"]):
        assert size == pytest.approx(800e9, rel=0.01)
    assert any("share a node" in caveat for caveat in decision["caveats"])


def test_a_flags_list_stays_one_value_in_a_zipped_variant(plan):
    base = recipe()
    base["backend"]["sglang_config"]["decode"]["cuda-graph-bs"] = [1, 2, 4]
    result = plan({"base": base, "zip_override_n": {"name": ["a", "b"]}})
    assert sections(result, "cuda-graph-bs-decode: [[1, 2, 4]]")
