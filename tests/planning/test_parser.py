"""`check --strict` beside each release's real parser."""

import json
import os
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support import release_folder
from support.commands import run

from sgl_dsv4_pools import launchfiles
from sgl_dsv4_pools.config.releases import DYNAMO_RELEASES, TESTED_RELEASES
from sgl_dsv4_pools.launchfiles.command import Reading
from sgl_dsv4_pools.launchfiles.files import read_files
from sgl_dsv4_pools.launchfiles.parsers import sglang_parser
from sgl_dsv4_pools.launchfiles.shell.scripts import read_pasted
from sgl_dsv4_pools.planning.rules import fixes
from sgl_dsv4_pools.planning.rules.parser import DEPRECATED, refusals
from sgl_dsv4_pools.testing.weightless.setup import environment

SERVE = "python -m sglang.launch_server --model-path flash"
RELEASES = [
    pytest.param(release, marks=pytest.mark.slow) if release == "0.5.22" else release
    for release in TESTED_RELEASES
]
# Answers a JSON line with whether those words parse, as launch_server or Dynamo would have it.
REAL_PARSER = """
import argparse, contextlib, io, json, runpy, sys
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils.server_args_config_parser import ConfigArgumentMerger
from sgl_dsv4_pools.config.flags import add_flags
tables, parser = runpy.run_path(sys.argv[1]), argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
add_flags(parser)
parser.error = sys.exit  # its usage text takes long to format
print("=", json.dumps([tables["sglang"](), tables["dynamo"]()]), flush=True)
worker = tables["dynamo_worker"]()
for is_dynamo, words in map(json.loads, sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        try:
            words = worker.parse_known_args(words)[1] if is_dynamo else words
            parser.parse_args(ConfigArgumentMerger(parser).merge_config_with_args(words))
            parses = True
        except (SystemExit, ValueError):
            parses = False
    print("=", json.dumps(parses), flush=True)
"""


class RealParser:
    def __init__(self, release, process):
        self.release, self._process = release, process
        self.tables = self._answer()

    def takes(self, words, is_dynamo=False):
        print(json.dumps([is_dynamo, words]), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        return json.loads(next(line for line in self._process.stdout if line[:2] == "= ")[2:])


@pytest.fixture(scope="module", params=RELEASES)
def real(request):
    variables, older = environment("cpu"), [request.param] * (request.param != TESTED_RELEASES[-1])
    for name in older:
        variables["PYTHONPATH"] += os.pathsep + str(release_folder(name))
    if dynamo_beside(request.param) != "1.6":
        variables["PYTHONPATH"] += os.pathsep + str(release_folder("dynamo-1.7"))
    script = Path(__file__).parents[2] / "scripts" / "parser_table.py"
    command, pipes = [sys.executable, "-c", REAL_PARSER, script], subprocess.PIPE
    with subprocess.Popen(command, env=variables, stdin=pipes, stdout=pipes, text=True) as process:
        yield RealParser(request.param, process)


def dynamo_beside(release):
    return {sglang: dynamo for dynamo, sglang in DYNAMO_RELEASES.items()}.get(release, "1.6")


def is_taken(command, release):
    return all(refusal.kind == DEPRECATED for refusal in refusals(command, release))


def pasted(words, release):
    return read_pasted(f"{SERVE} {shlex.join(words)}", "--server", None, Reading(release))[0]


def with_fixes(words, findings):
    """As a reader of the messages would edit them."""
    text = f" {shlex.join(words)} "
    for finding in findings:
        fix = re.search(r"(?:Write (.*) in place of|Drop) (--.*)\.$", finding["message"])
        if fix and ": SGLang " in finding["message"]:
            for at, old in enumerate(re.split(r" (?=--)", fix[2])):
                text = text.replace(f" {old} ", f" {(fix[1] or '') * (at == 0)} ")
    return shlex.split(text)


def test_the_tables_are_the_parsers(real):
    folder = Path(launchfiles.__file__).with_name("tables")
    names = f"sglang-{real.release}", f"dynamo-{dynamo_beside(real.release)}"
    stored = [json.loads((folder / f"{name}.json").read_text()) for name in names]
    assert stored == real.tables


@pytest.mark.parametrize("step", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_flags_with_right_and_wrong_values(real, step):
    rng, flags = random.Random(0), sglang_parser(real.release).flags
    values = ["4", "-1", "0.5", "1e3", "8k", "1.5Mi", "true", "auto", "x y", "", "{}", "[1]", "-x"]
    differing = []
    names = {*flags, *sglang_parser("0.5.21").flags} - {"-h", "--help", "--config"}
    for name in sorted(names)[::step]:
        if name == "--lora-paths":  # its action reads each value further
            continue
        choices = (flags[name].choices if name in flags else None) or values
        for spelled in (name, name, name, name[: rng.randrange(5, len(name) + 5)], name + "s"):
            given = rng.choices(rng.choice([choices, values]), k=rng.choice([0, 1, 1, 1, 2]))
            words = [f"{spelled}={given[0]}"] if given and rng.random() < 0.2 else [spelled, *given]
            is_help = "--help".startswith(spelled) or "--config".startswith(spelled)
            ours = is_help or is_taken(pasted(words, real.release), real.release)
            differing += [words] * (not is_help and ours != real.takes(["--model-path=x", *words]))
    assert differing == []


@pytest.mark.parametrize(
    "text",
    [
        *("tp-size: 4", "tp_size: 4", "tp: 4.0", "--tp: 4", "tp: null", "tp: 0x10", "port: 1_000"),
        *("trust-remote-code: true", "trust-remote-code: 'true'", "trust_remote_code: false"),
        *("trust-remote: true", "trust-remote-code: 1", "host: yes", "enable-dsv4-pools: on"),
        *("cuda-graph-bs-decode: [1, 2]", "cuda-graph-bs-decode: []", "tp: [1, 2]"),
        *("cuda-graph-config: {decode: {max_bs: 8}}", "cuda-graph-config: {decode: {most: 8}}"),
        *("enable-dp-attention: true", "enable-dp-attention: false", "lora-paths: [a]"),
    ],
)
def test_a_config_file_is_read_as_sglang_reads_it(real, text, tmp_path):
    (path := tmp_path / "server.yaml").write_text(text)
    words = ["--config", str(path)]
    ours = is_taken(pasted(words, real.release), real.release)
    assert ours == real.takes(["--model-path", "x", *words])


def test_each_known_fix_parses(real):
    takes_value = ("-bs", "-backend", "-mode", "-compiler")
    values = {"-backend": "fa3", "-mode": "round-robin-split", "-compiler": "eager", "-bs": "8"}
    lines = [
        [flag, *(values[end] for end in takes_value if flag.endswith(end))] for flag in fixes._FLAGS
    ]
    lines += [["--tp", "8", "--dp", "8", "--enable-dp-attention"], ["--tp_size", "4"]]
    lines += [["--tp", "8", "--attn-dp-size", "8"], ["--attention-backend", "compressed"]]
    for words in lines:
        server = f"{SERVE} {shlex.join(words)}"
        result = run("check", "--json", "--sglang", real.release, "--server", server)
        assert real.takes(["--model-path=x", *with_fixes(words, result.json["findings"])]), (
            result.out
        )


def test_the_shared_recipes_and_their_fixes(real, shared_data):
    verdicts = set()
    for path in sorted((shared_data / "recipes").rglob("*.yaml")):
        findings = run("check", "--json", "--strict", "--sglang", real.release, path).json[
            "findings"
        ]
        all_parse = True
        for command in read_files([path], Reading(real.release))[0]:
            words = ["--model-path=x", *(word for item in command.typed for word in item.words)]
            is_dynamo = command.launcher == "dynamo"
            all_parse &= (parses := real.takes(words, is_dynamo))
            assert is_taken(command, real.release) == parses, command.place
            assert real.takes(with_fixes(words, findings), is_dynamo), command.place
        errors = [f["message"] for f in findings if f["severity"] == "error"]
        errors = [message for message in errors if re.match(r"--\S+: SGLang ", message)]
        assert all_parse == (not errors)
        verdicts.add(all_parse)
    assert False in verdicts


def test_a_recipes_flags_are_passed_as_srt_slurm_passes_them(tmp_path):
    flags = {"tp_size": 4, "trust-remote-code": True, "enable-metrics": False, "bs": [1, 2]}
    (path := tmp_path / "r.yaml").write_text(yaml.safe_dump({"roles": {"agg": {"args": flags}}}))
    (command,) = read_files([path], Reading("1.0.1"))[0]
    words = " ".join(word for item in command.typed for word in item.words)
    assert words == "--bs 1 2 --tp-size 4 --trust-remote-code"


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (f"{SERVE} --cuda-graph-max-bs 48", "Write --cuda-graph-max-bs-decode 48"),
        (f"{SERVE} --trust-remote-code true", "'true' for no flag's value"),
        (f"{SERVE} --mem-fraction-static 85%", "a number"),
        (f"{SERVE} --trust-remte-code", "Did you mean --trust-remote-code?"),
        ("sglang serve --tp 4", "--model-path"),
        ("python -m dynamo.sglang --model flash --enable-dsv4-pools", "SGLANG_ENABLE_DSV4_POOLS=1"),
    ],
)
def test_a_refused_flag_is_a_warning_and_under_strict_an_error(server, cause):
    for words, severity, status in (((), "warning", 0), (("--strict",), "error", 1)):
        result = run("check", "--json", "--server", server, *words)
        (finding,) = result.json["findings"]
        assert (result.status, finding["severity"]) == (status, severity)
        assert cause in finding["message"]


def test_strict_reports_a_value_that_is_otherwise_unreadable():
    assert run("check", "--server", f"{SERVE} --tp four").status == 2
    assert run("check", "--server", f"{SERVE} --tp four", "--strict").status == 1
