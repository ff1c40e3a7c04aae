"""`check` on the SGLang release that a Dynamo deployment will really have."""

import pytest
import yaml
from support.commands import run

STOCK = "nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.6.1"
NEXT = STOCK.replace("1.6.1", "1.7.0")
OURS = "dynamo-sglang-dsv4-pools:1.6.1-sglang1.0.1"
ON = {"SGLANG_ENABLE_DSV4_POOLS": "1"}
DECODE_CACHE = "--disaggregation-decode-enable-radix-cache"
PROCESSOR = ["--dyn-chat-processor", "sglang"]


@pytest.fixture
def graph(tmp_path):
    def graph(image, variables, decode="", frontend=None):
        def service(**container):
            return {"extraPodSpec": {"mainContainer": {"image": image} | container}}

        def worker(role, flags=""):
            line = f"python3 -m dynamo.sglang --model flash --disaggregation-mode {role} {flags}"
            return service(command=line.split())

        services = {"p": worker("prefill"), "d": worker("decode", decode)}
        spec = {
            "envs": [{"name": name, "value": value} for name, value in variables.items()],
            "services": services | {"Frontend": service(**frontend or {})},
        }
        document = {"apiVersion": "v1alpha1", "kind": "DynamoGraphDeployment", "spec": spec}
        (path := tmp_path / "graph.yaml").write_text(yaml.safe_dump(document))
        return path

    return graph


@pytest.mark.parametrize(
    ("image", "variables", "decode", "cause"),
    [
        (STOCK, {}, "", None),
        (STOCK, ON, "--gateway-workers 2", None),
        (NEXT, {}, "--freeze-gc-after-init", None),
        (OURS, ON, f"{DECODE_CACHE} --tokenizer-worker-num 1", None),
        ("serving:1", {}, "", None),
        (STOCK, {}, "--enable-dsv4-pools", "set SGLANG_ENABLE_DSV4_POOLS=1 in its place"),
        (STOCK, {}, "--freeze-gc-after-init", "no such flag"),
        (STOCK, ON, "--engram-config {}", "It came with SGLang"),
        (STOCK, ON, DECODE_CACHE, "use ours: SGLANG_ENABLE_DSV4_POOLS=1"),
        (STOCK, ON | {"SGLANG_DSV4_POOLS_INDEXER": "1"}, "", "needs SGLang 1.0.1; this is 0.5.21"),
        (OURS, {}, "", "without the plugin"),
        (OURS, ON, "--gateway-workers=2", "gateway mode"),
        (OURS, ON, "--tokenizer-worker-num 4", "gateway mode"),
        (OURS, ON | {"DYN_SGL_GATEWAY_WORKERS": "2"}, "", "gateway mode"),
    ],
)
def test_strict_fails_the_workers_that_cannot_start(graph, image, variables, decode, cause):
    result = run("check", "--json", "--strict", graph(image, variables, decode))
    assert result.status == bool(cause)
    assert not cause or any(cause in error["message"] for error in result.findings("error"))


@pytest.mark.parametrize(
    "frontend",
    [
        {"command": ["python3", "-m", "dynamo.frontend"], "args": PROCESSOR},
        {"args": ["python3 -m dynamo.frontend --dyn-chat-processor=sglang"]},
        {"args": PROCESSOR},
        {"env": [{"name": "DYN_CHAT_PROCESSOR", "value": "sglang"}]},
    ],
)
def test_sglangs_chat_processor_needs_the_release_that_dynamo_ships(graph, frontend):
    assert run("check", "--strict", graph(STOCK, ON, frontend=frontend)).status == 0
    result = run("check", "--strict", path := graph(OURS, ON, frontend=frontend))
    assert (result.status, "chat processor" in result.out) == (1, True)
    assert run("check", path).status == 0


def test_a_recipes_frontend(tmp_path):
    recipe = {
        "model": {"container": OURS},
        "frontend": {"args": {"dyn-chat-processor": "sglang"}},
        "roles": {"agg": {"args": {"tp": 4}, "env": ON}},
    }
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (error,) = run("check", "--json", "--strict", path).findings("error")
    assert "chat processor" in error["message"]


def test_the_answer_says_which_release_it_is_for(graph):
    path = graph(NEXT, {})
    assert "SGLang 0.5.22 under Dynamo 1.7.0, as Dynamo 1.7 ships it." in run("check", path).err
    assert run("check", "--json", path).json["sglang"] == "0.5.22"
    result = run("check", "--json", "--strict", "--sglang", "1.0.1", path)
    assert (result.status, result.json["runtimes"][0]["source"]) == (1, "option")
    assert "SGLang 1.0.1 is assumed under Dynamo" in run("check", graph("serving:1", {})).err
