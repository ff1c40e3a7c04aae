"""Files with more in them than servers: clients, sidecars, guards and endless loops."""

import pytest
import yaml
from support.commands import run

MODEL = "deepseek-ai/DeepSeek-V4-Flash"
SERVE = f"sglang serve {MODEL} --tp 4"
BROKEN = f"{SERVE} --dcp-size 2"  # an error, if it is read
BUSY = "while true; do n=$((n + 1)); for i in {1..99}; do A=$n; done; done"


@pytest.fixture
def script(tmp_path):
    def check(text, *words):
        (tmp_path / "launch.sh").write_text(text)
        return run("check", "--json", tmp_path / "launch.sh", *words)

    return check


@pytest.fixture
def manifest(tmp_path):
    def check(document, *words):
        (tmp_path / "file.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
        return run("check", "--json", tmp_path / "file.yaml", *words)

    return check


def custom(spec):
    return {"apiVersion": "example.com/v1", "kind": "Runtime", "spec": spec}


def messages(result, severity):
    return " ".join(finding["message"] for finding in result.findings(severity))


@pytest.mark.parametrize(
    "client",
    [
        f'"$TOOLS/bin/loadgen" run --model {MODEL} --target x --users 16',
        f"$PYTHON -m sglang.bench_one_batch --model-path {MODEL} --tp 4 --batch-size 1",
        f"$PYTHON evaluate.py --model-path {MODEL} --shots 5",
        f"$BENCH --model {MODEL} --host h --port 1 --num-prompts 10",
        f"docker run sglang-bench --model {MODEL} --users 16",
    ],
)
def test_a_client_is_no_server(script, client):
    result = script(f"{SERVE} &\n{client}", "--strict")
    assert (result.status, result.json["deployments"]) == (0, 1)


@pytest.mark.parametrize("flags", [f"--model {MODEL}", f"--model {MODEL} --tp 4 --tpyo"])
def test_an_unknown_program_with_a_servers_flags_is_one(script, flags):
    assert script(f"$SERVE {flags} --dcp-size 2").status == 1


@pytest.mark.parametrize(
    "other",
    [
        {"image": "loadgen", "args": ["--model", MODEL, "--users", "16"]},
        {"image": "vllm/vllm-openai", "args": ["--model", MODEL, "--tensor-parallel-size", "3"]},
        {"image": "registry", "args": ["serve", "/etc/registry.yml"]},
    ],
)
def test_another_images_arguments_are_no_server(manifest, other):
    result = manifest(custom({"containers": [{"command": SERVE.split()}, other]}), "--strict")
    assert (result.status, result.json["deployments"]) == (0, 1)


@pytest.mark.parametrize(
    ("guard", "name"),
    [
        ('need() { for n; do [ -n "${!n:-}" ] || exit 1; done; }; need HOST PORT', "PORT"),
        ('PORT=${LISTEN:-}\nif [[ -z $PORT ]]; then echo "no port"; exit 2; fi', "LISTEN"),
        ('has() { [ -n "${TOKEN-}" ]; }\nhas || { echo "no token"; exit; }', "TOKEN"),
        ('case "${1:-}" in start) ;; *) exit 1 ;; esac', "@"),
    ],
)
def test_a_required_variable_is_named_and_the_rest_is_checked(script, guard, name):
    result = script(f"{guard}\n{BROKEN} ${{EXTRA:-}}")
    assert "--dcp-size" in messages(result, "error")
    assert f"--env {name}=VALUE" in messages(result, "warning")
    assert "EXTRA" not in result.out


def test_a_script_that_exits_first_names_the_line(script):
    guard = "N=1\nif [ $N -lt 2 ]; then exit 1; fi"
    assert "launch.sh:2: the script exits at `if [ $N -lt 2 ]" in script(f"{guard}\n{SERVE}").err
    assert "the script exits at" in messages(script(f"{SERVE} &\n{guard}\n{SERVE}"), "warning")


def test_a_server_after_an_endless_loop_is_checked(script):
    assert script(f"n=0\n({BUSY}) &\n{BROKEN}").status == 1


def test_a_server_before_a_limit_is_checked(script):
    result = script(f"{BROKEN} &\nf() {{ f; }}; f")
    assert (result.status, "--dcp-size" in messages(result, "error")) == (2, True)
    assert "nest over the limit" in result.err


@pytest.mark.parametrize(
    ("side", "status"),
    [(f"n=0; {BUSY}", 1), ("f() { f; }; f", 1), ("echo '", 1), (f"{SERVE} '", 2)],
)
def test_one_container_does_not_stop_the_others(manifest, side, status):
    side = {"command": ["sh", "-c", side.replace("$", "$$")]}
    result = manifest({"services": {"side": side, "engine": {"command": BROKEN}}})
    assert (result.status, "--dcp-size" in messages(result, "error")) == (status, True)
    assert result.findings("note") or result.json["unread"]


def test_a_container_in_a_field_of_its_own(manifest):
    probe = {"exec": {"command": ["sglang", "serve"]}}
    runner = {"name": "main", "command": BROKEN.split(), "livenessProbe": probe}
    result = manifest(custom({"engine": {"leader": {"runner": runner}, "containers": []}}))
    assert (result.status, result.json["deployments"]) == (1, 1)


def test_a_launcher_outside_any_container_is_reported(manifest):
    assert "outside any container" in manifest(custom({"entrypoint": SERVE})).err
