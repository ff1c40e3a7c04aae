"""Kubernetes manifests and Compose files. Each kind is given a matched pair, and then a slip."""

import base64
import subprocess
import sys

import pytest
import yaml
from support.commands import run

FP4, STATE = "--enable-deepseek-v4-fp4-indexer", "SGLANG_DSV4_COMPRESS_STATE_DTYPE"
ROLES = ("prefill", "decode")
HALF = [{"name": STATE, "value": "bf16"}]


@pytest.fixture
def check(tmp_path):
    def check(*documents, words=(), name="all.yaml"):
        (tmp_path / name).write_text(yaml.safe_dump_all(documents))
        return run("check", "--json", tmp_path / name, *words)

    return check


def line(role, model="Flash"):
    return f"sglang serve --model-path deepseek-ai/DeepSeek-V4-{model} --disaggregation-mode {role}"


def container(role, more="", **fields):
    return {"name": "main", "command": f"{line(role)} {more}".split()} | fields


def pod(*containers, **fields):
    return {"spec": {"containers": list(containers)} | fields}


def resource(kind, name, **fields):
    return {"apiVersion": "any/v1", "kind": kind, "metadata": {"name": name}} | fields


def workload(role, template=None, kind="Deployment", name=None):
    return resource(kind, name or role, spec={"template": template or pod(container(role))})


def plain(kind):
    return lambda env: [workload(r, pod(container(r, env=env[r])), kind) for r in ROLES]


def leader_worker_sets(env):
    def one(role):
        each = container(role, "--tp 8 --nnodes $(LWS_GROUP_SIZE)")
        templates = {"leaderTemplate": pod(each), "workerTemplate": pod(each | {"env": env[role]})}
        return resource(
            "LeaderWorkerSet", role, spec={"leaderWorkerTemplate": {"size": 2} | templates}
        )

    return list(map(one, ROLES))


def group(role_fields):
    def documents(env):
        roles = [{"name": r} | role_fields(r, pod({"name": "main", "env": env[r]})) for r in ROLES]
        shared = [{"name": r, "template": pod(container(r))} for r in ROLES]
        return [resource("RoleBasedGroup", "g", spec={"roles": roles, "roleTemplates": shared})]

    return documents


def dynamo(role):
    return line(role).replace("sglang serve", "python3 -m dynamo.sglang")


def graph_v1alpha1(env):
    services = {
        r: {"envs": env[r], "extraPodSpec": {"mainContainer": {"args": [dynamo(r)]}}} for r in ROLES
    }
    shared = [{"name": STATE, "value": "fp32"}]
    return [resource("DynamoGraphDeployment", "g", spec={"envs": shared, "services": services})]


def graph_v1beta1(env):
    parts = [
        {
            "name": r,
            "podTemplate": pod({"name": "main", "command": dynamo(r).split(), "env": env[r]}),
        }
        for r in ROLES
    ]
    return [resource("DynamoGraphDeployment", "g", spec={"components": parts})]


def compose(env):
    variables = {r: [f"{e['name']}={e['value']}" for e in env[r]] for r in ROLES}
    return [{"services": {r: {"command": line(r), "environment": variables[r]} for r in ROLES}}]


KINDS = {
    "Deployment": plain("Deployment"),
    "StatefulSet": plain("StatefulSet"),
    "List": lambda env: [resource("List", "", items=plain("Job")(env))],
    "LeaderWorkerSet": leader_worker_sets,
    "RoleBasedGroup v1alpha1": group(
        lambda r, patch: {
            "template": pod(container(r)),
            "leaderWorkerSet": {"size": 2, "patchWorkerTemplate": patch},
        }
    ),
    "v1alpha1 by reference": group(lambda r, p: {"templateRef": {"name": r}, "templatePatch": p}),
    "RoleBasedGroup v1alpha2": group(
        lambda r, patch: {
            "leaderWorkerPattern": {"template": pod(container(r)), "leaderTemplatePatch": patch}
        }
    ),
    "v1alpha2 by reference": group(
        lambda r, patch: {"standalonePattern": {"templateRef": {"name": r, "patch": patch}}}
    ),
    "DynamoGraphDeployment v1alpha1": graph_v1alpha1,
    "DynamoGraphDeployment v1beta1": graph_v1beta1,
    "Compose": compose,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(kind, check):
    matched = check(*KINDS[kind]({"prefill": [], "decode": []}), words=["--strict"])
    assert (matched.json["findings"], matched.json["unread"]) == ([], [])
    (error,) = check(*KINDS[kind]({"prefill": [], "decode": HALF})).findings("error")
    assert STATE in error["message"]


STORES = [
    resource("ConfigMap", "cache", data={STATE: "bf16", "DTYPE": "bf16", "FLAG": FP4}),
    resource("ConfigMap", "files", data={"d.yaml": f"{FP4[2:]}: true\n"}),
    resource("ConfigMap", "run", data={"run.sh": f"#!/bin/sh\n{line('decode')} {FP4}\n"}),
    resource("Secret", "cache", data={STATE: base64.b64encode(b"bf16").decode()}),
]
VOLUMES = [{"name": name, "configMap": {"name": name}} for name in ("files", "run")]
MOUNTS = [{"name": "files", "mountPath": "/etc/sgl"}, {"name": "run", "mountPath": "/opt"}]
FROM_MAP = {"configMapRef": {"name": "cache"}}


@pytest.mark.parametrize(
    "decode",
    [
        container("decode", envFrom=[FROM_MAP]),
        container("decode", envFrom=[{"secretRef": {"name": "cache"}}]),
        container("decode", envFrom=[FROM_MAP | {"prefix": STATE.removesuffix("DTYPE")}]),
        container(
            "decode", "$(FROM_THE_MAP_FLAG)", envFrom=[FROM_MAP | {"prefix": "FROM_THE_MAP_"}]
        ),
        container(
            "decode",
            env=[
                {"name": STATE, "valueFrom": {"configMapKeyRef": {"name": "cache", "key": "DTYPE"}}}
            ],
        ),
        container("decode", env=[{"name": "T", "value": "bf16"}, {"name": STATE, "value": "$(T)"}]),
        container("decode", "--config /etc/sgl/d.yaml", volumeMounts=MOUNTS),
        {"command": ["/opt/run.sh"], "volumeMounts": MOUNTS},
        {"args": [*line("decode").split()[2:], FP4]},
        {"command": ["bash", "-lc"], "args": [f"F={FP4}\nexec {line('decode')} $$F"]},
    ],
)
def test_a_setting_from_elsewhere_in_the_folder(decode, check, tmp_path):
    check(*STORES, name="stores.yaml")
    check(workload("prefill"), name="prefill.yaml")
    check(workload("decode", pod(decode, volumes=VOLUMES)), name="decode.yaml")
    result = run("check", "--json", tmp_path)
    assert [(f["severity"], "disagree" in f["message"]) for f in result.json["findings"]] == [
        ("error", True)
    ]


@pytest.mark.parametrize(
    ("decode", "named", "supplied"),
    [
        (container("decode", envFrom=[FROM_MAP]), "ConfigMap cache", f"{STATE}=bf16"),
        (container("decode", "$(EXTRA)"), "$(EXTRA)", f"EXTRA={FP4}"),
        (
            container(
                "decode", env=[{"name": STATE, "valueFrom": {"secretKeyRef": {"name": "s"}}}]
            ),
            STATE,
            f"{STATE}=bf16",
        ),
    ],
)
def test_what_is_not_in_the_files_is_named_and_can_be_supplied(decode, named, supplied, check):
    documents = workload("prefill"), workload("decode", pod(decode))
    (warning,) = check(*documents).json["findings"]
    assert (warning["severity"], named in warning["message"]) == ("warning", True)
    assert check(*documents, words=["--env", supplied]).status == 1


def test_several_deployments_find_their_own_peers(check):
    def named(name, role, model, more=""):
        each = {"command": f"{line(role, model)} {more}".split()}
        return workload(role, pod(each), name=f"{name}-{role}")

    stacks = (("a", "Flash", FP4), ("b", "Flash", ""), ("c", "Pro", ""))
    documents = [named(name, r, model, more) for r in ROLES for name, model, more in stacks]
    other = workload("", pod({"command": ["sglang", "serve", "Qwen/Qwen3-32B"]}), name="qwen")
    result = check(*documents, other)
    assert (result.status, result.json["deployments"]) == (0, 3)
    assert ["Qwen3-32B" in f["message"] for f in result.json["findings"]] == [True]
    assert "no peer here" in check(documents[0]).findings("note")[0]["message"]


@pytest.mark.parametrize("is_script", [False, True])
def test_stdin(is_script):
    text = yaml.safe_dump_all([None, *plain("Deployment")({"prefill": [], "decode": HALF})])
    text = f"$ {line('prefill')} &\n$ {line('decode')} {FP4}" if is_script else text
    command = [sys.executable, "-m", "sgl_dsv4_pools.cli", "check", "-"]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    assert (done.returncode, done.stdout[:6], "0 warnings" in done.stdout) == (1, "stdin:", True)


COMPOSE = f"""\
x-server: &server
  entrypoint: [sglang, serve, --model-path, flash]
  environment: &variables
    {STATE}: ${{DTYPE:-fp32}}
services:
  prefill:
    <<: *server
    command: --disaggregation-mode prefill --tp ${{TP:-${{GPUS-4}}}}
  base:
    <<: *server
    entrypoint: sleep 1
  decode:
    extends: {{service: base}}
    entrypoint: sglang serve --model-path flash
    command: --disaggregation-mode decode --tp 4
"""


@pytest.mark.parametrize(
    ("more", "files", "words", "status"),
    [
        ("", {}, [], 0),
        ("", {}, ["--env", "DTYPE=bf16"], 0),
        ("", {}, ["--env", "GPUS=3"], 1),
        ("", {".env": "# ours\nexport TP='3'"}, [], 1),
        ("", {".env": "TP=3"}, ["--env", "TP=8"], 0),
        (f"environment: [{STATE}=bf16]", {}, [], 1),
        (f"environment: [{STATE}]", {".env": f"{STATE}=bf16"}, [], 1),
        ("env_file: d.env", {"d.env": "SGLANG_OPT_USE_ONLINE_COMPRESS=1"}, [], 1),
        ("env_file: d.env", {"d.env": f"{STATE}=bf16"}, [], 0),
        (
            "",
            {"compose.override.yaml": f"services: {{decode: {{environment: [{STATE}=bf16]}}}}"},
            [],
            1,
        ),
        (
            "volumes: [./d.yaml:/d.yaml:ro]\n    command: --config /d.yaml",
            {"d.yaml": f"{FP4[2:]}: true\ndisaggregation-mode: decode"},
            [],
            1,
        ),
    ],
)
def test_compose(more, files, words, status, tmp_path):
    for name, text in (files | {"compose.yaml": f"{COMPOSE}    {more}\n"}).items():
        (tmp_path / name).write_text(text)
    result = run("check", "--json", tmp_path, *words)
    assert (result.status, result.json["deployments"], result.findings("warning")) == (
        status,
        1,
        [],
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("kind: Service\napiVersion: v1", "no SGLang server is started"),
        ("kind: Pod\napiVersion: v1\nspec: {containers: [{command: x}]}", ":3: expected a list"),
        ("kind: Pod\napiVersion: v1\nmetadata:\n  name: {{ .Release.Name }}", "helm template"),
        ("kind: Kustomization\napiVersion: v1", "kustomize build"),
        ("services: {a: {extends: a}}", "or itself"),
        ("include: [bad.yaml]", "over 8 deep"),
        ('services: {a: {command: "sglang serve \'"}}', "quotes"),
    ],
)
def test_a_bad_manifest(text, cause, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    run("check", tmp_path / "bad.yaml").assert_refused(cause)


@pytest.mark.parametrize(
    ("model", "has_profiles", "status", "pairs"),
    [("Flash", False, 1, 4), ("Pro", False, 0, 2), ("Flash", True, 0, 2)],
)
def test_each_prefill_meets_each_decode_that_starts_with_it(
    model, has_profiles, status, pairs, check
):
    services = {
        f"{role}-{name}": {"command": line(role, model) + more, "profiles": [name] * has_profiles}
        for name, model, more in (("a", "Flash", ""), ("b", model, f" {FP4}"))
        for role in ROLES
    }
    roles = [
        {"name": n, "template": pod({"command": s["command"].split()})} for n, s in services.items()
    ]
    documents = [{"services": services}, resource("RoleBasedGroup", "g", spec={"roles": roles})]
    for result in map(check, documents[: 2 - has_profiles]):
        assert (result.status, result.json["deployments"]) == (status, pairs)


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("field", ["labels", "annotations"])
def test_a_variable_from_the_pods_own_metadata(field, is_bare, check):
    source = {"fieldRef": {"fieldPath": f"metadata.{field}['a.io/role']"}}
    template = pod(container("$(ROLE)", env=[*HALF, {"name": "ROLE", "valueFrom": source}]))
    template["metadata"] = {field: {"a.io/role": "decode"}}
    decode = resource("Pod", "") | template if is_bare else workload("decode", template)
    assert [f["severity"] for f in check(workload("prefill"), decode).json["findings"]] == ["error"]


@pytest.mark.parametrize(("namespace", "status"), [(None, 1), ("other", 0)])
def test_a_server_without_a_namespace_may_join_any(namespace, status, check):
    pair = [workload(r) | {"metadata": {"name": r, "namespace": "llm"}} for r in ROLES]
    canary = workload("decode", pod(container("decode", FP4)), name="canary")
    canary["metadata"]["namespace"] = namespace
    assert check(*pair, canary).status == status
