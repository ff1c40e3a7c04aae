"""Compose projects of several files. Status 1 means that bf16 reached one role alone."""

from pathlib import Path

import pytest
from support.commands import run

STATE = "SGLANG_DSV4_COMPRESS_STATE_DTYPE"
HALF = f"environment: {{{STATE}: bf16}}"


def server(role, more=""):
    command = f"sglang serve --model-path flash --disaggregation-mode {role}"
    return f"  {role}:\n    image: i\n    command: {command}\n    {more}\n"


def pair(more=""):
    return f"services:\n{server('prefill')}{server('decode', more)}"


def amended(more):
    return f"services:\n  decode:\n    {more}\n"


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(files, *names):
        for name, text in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        result = run("check", "--json", *names)
        assert (result.json["unread"], result.findings("warning")) == ([], [])
        return result

    monkeypatch.chdir(tmp_path)
    return check


@pytest.mark.parametrize(
    ("names", "status", "deployments"),
    [
        ("compose.yaml compose.prod.yaml", 1, 1),
        ("compose.prod.yaml compose.yaml", 1, 1),
        ("compose.yaml compose.prod.yaml undo.yaml", 0, 1),
        ("compose.yaml whole.yaml", 0, 2),
        (".", 1, 4),
    ],
)
def test_a_file_is_laid_over_the_one_that_it_amends(names, status, deployments, check):
    files = {"compose.yaml": pair(), "compose.prod.yaml": amended(HALF), "whole.yaml": pair()}
    result = check(files | {"undo.yaml": amended(HALF.replace("bf16", "fp32"))}, *names.split())
    assert (result.status, result.json["deployments"]) == (status, deployments)
    assert ("read as with -f" in result.out) == ("whole" not in names)


@pytest.mark.parametrize(
    ("base", "override", "status"),
    [
        ("env_file: half.env", "env_file: [other.env]", 1),
        ("env_file: half.env", "env_file: !override [other.env]", 0),
        ("env_file: half.env", "env_file: !reset []", 0),
        (HALF, "environment: [A=b]", 1),
        (HALF, "environment: !override [A=b]", 0),
        (HALF, "environment: !reset []", 0),
        (HALF, f"environment: {{{STATE}: !reset null}}", 0),
    ],
)
def test_an_override_adds_unless_its_tag_says_otherwise(base, override, status, check):
    files = {"compose.yaml": pair(base), "compose.override.yaml": amended(override)}
    assert check(files | {"half.env": f"{STATE}=bf16", "other.env": "A=b"}, ".").status == status


@pytest.mark.parametrize(
    ("named", "more"),
    [
        ("include: [d/x.yaml]", "env_file: a.env"),
        ("include: [d/x.yaml]", f"environment: ['{STATE}=${{DTYPE:-fp32}}']"),
        ("include: [{path: d/x.yaml, env_file: d/a.env}]", f"environment: [{STATE}]"),
        ("  decode: {extends: {file: d/x.yaml, service: decode}}", "env_file: a.env"),
    ],
)
def test_another_folders_file_takes_its_paths_and_variables_from_there(named, more, check):
    files = {
        "compose.yaml": f"services:\n{server('prefill')}{named}",
        "d/x.yaml": f"services:\n{server('decode', more)}",
    }
    files |= {"a.env": "A=b", "d/a.env": f"{STATE}=bf16", "d/.env": "DTYPE=bf16"}
    assert check(files, "compose.yaml").status == check(files, ".").status == 1
