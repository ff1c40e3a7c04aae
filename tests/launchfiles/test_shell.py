"""The shell reader beside bash itself, which runs each script with a stand-in for the server."""

import json
import os
import re
import subprocess
import sys

import pytest
from support.commands import run

from sgl_dsv4_pools.launchfiles.command import Reading
from sgl_dsv4_pools.launchfiles.files import read_files

FP4, STATE = "--enable-deepseek-v4-fp4-indexer", "SGLANG_DSV4_COMPRESS_STATE_DTYPE"
SERVE = "sglang serve --model-path flash"
RECORDER = f"""#!{sys.executable} -IS
import json, os, sys
variables = {{k: v for k, v in os.environ.items() if k.startswith("SGLANG_")}}
print(json.dumps([sys.argv[2:], variables]), file=open(os.environ["RECORD"], "a"))
"""
SCRIPTS = {
    "arrays": 'A=(--a "b c"); A+=(--d); A[1]=e; S "${A[@]}" "${A[*]}" ${A[@]} ${#A[@]} ${A[-1]}',
    "empty arrays": 'A=(); B=(--x "y z"); S "${A[@]}" ${A[@]+"${A[@]}"} ${B[@]+"${B[@]}"}',
    "slices": 'A=(--a --b --c); X=abcdef; S "${A[@]:1}" "${A[@]:0:1}" ${X:2:2} ${X: -1} ${#X}',
    "keyed arrays": 'declare -A T=([p]=8 [d]=4); r=d; T[x]=1; S --tp "${T[$r]}" ${T[p]} ${T[x]}',
    "strings": 'A="--a 1"; A+=" --b"; A="$A --c"; S $A "$A" x$A"y" \'$A\' "a\\"b" a\\ b ""',
    "blanks in quotes": 'A=1 B=2; S "$A $B" " $A  ${B} " "$A\n$B" "$" "a$"',
    "json": 'J=\'{"a": 1}\'; S --j "$J" --k \'{"b": [1, 2]}\' --l "{\\"c\\": $((1+1))}"',
    "defaults": 'E=; S ${U:-4} ${E:-5} "${E-6}" ${U:-${V:-7}} "${U:-a b}" ${U:---x 1} ${W:=8} $W',
    "alternatives": 'B="a b"; E=; S ${B:+--x "$B"} ${E:+--y} "${B:+--z}"',
    "edits": "P=/m/DeepSeek-V4.tar; S ${P##*/} ${P%.*} ${P#/} ${P/V4/x} ${P//e/E} ${P,,} ${P^^}",
    "indirection": "A=B; B=7; S ${!A}",
    "arithmetic": "T=4; ((T++)); let T*=2; S $((T*32)) $(($T/3)) $((1<<4)) $((T>8 ? 1 : 2)) $T",
    "export order": "S --a; export SGLANG_A=1; S --b; SGLANG_A=2; S --c; unset SGLANG_A; S --d",
    "not exported": "SGLANG_A=1; S --a; export SGLANG_A; S --b; export -n SGLANG_A; S --c",
    "prefix": "A=1; SGLANG_A=$A SGLANG_B=x A=2 S $A; S --b; env SGLANG_C=3 S --c",
    "env": 'export SGLANG_A=1 SGLANG_B=2; E=(SGLANG_C=3); env -u SGLANG_A "${E[@]}" S',
    "export all": "set -a; SGLANG_A=1; set +a; SGLANG_B=2; S",
    "export words": 'V="SGLANG_A=1 SGLANG_B=2"; export $V; declare -x SGLANG_C=3; S',
    "subshells": "(export SGLANG_A=1; S --a); S --b; { export SGLANG_B=1; }; S --c",
    "background": "export SGLANG_A=1 & wait; S --a >log 2>&1 & wait; S >log --b 2>&1 | tee x",
    "functions": 'f() { local r=$1; shift; S --r $r "$@" $#; }; r=0; f p --x 1; f d; S $r',
    "function variables": "function f { S; }; SGLANG_A=1 f; g() { local -x SGLANG_B=1; f; }; g; f",
    "return": "f() { [ $1 = a ] && return; A+=(--$1); }; A=(); f a; f b; S ${A[@]}",
    "if": 'M=1; if [ "$M" = 0 ]; then S --a; elif [[ $M == 1 && -n $M ]]; then S --b; else S; fi',
    "tests": "[ a = 1 -a b ] || S --a; [[ ab == a* ]] && S --b; test 2 -gt 1 && S --c; ! true || S",
    "flags as conditions": "M=false; A=(); $M && A+=(--a); if ! $M; then A+=(--b); fi; S ${A[@]}",
    "case": "for r in p d x; do case $r in p|q) S --p;; d*) S --d;; *) S --o;; esac; done",
    "loops": "for i in {1..2} $(seq 3 4); do S $i; done; for ((i=0;i<2;i++)); do S x$i; done",
    "while": "i=0; while [ $i -lt 3 ]; do i=$((i+1)); [ $i = 2 ] && continue; S $i; done",
    "retry": "while true; do S --a && break; sleep 1; done; until S --b; do sleep 1; done",
    "options": "set -- --tp 4 -v; while [[ $# -gt 0 ]]; do case $1 in --tp) T=$2; shift 2;; "
    "*) shift;; esac; done; S $T",
    "exit": "S --a; exit 0; S --b",
    "eval": 'C="S --j \'a b\'"; eval "$C --c"; D=(S --d); "${D[@]}"; E="S --e"; $E',
    "inner shell": "export SGLANG_A=1; B=2; bash -ec \"SGLANG_B=$B S \\$1\" sh --x; sh -c 'S'",
    "wrappers": "nohup timeout 50 S --a >/dev/null; exec S --b",
    "source": "echo 'export SGLANG_A=1; T=4' > e.sh; . ./e.sh; S $T",
    "other script": "cat > w.sh <<'EOF'\nS --r $1\nEOF\nSGLANG_A=1 bash w.sh p; bash w.sh d",
    "here-document": "T=4\nbash <<EOF\nexport SGLANG_A=$T\nS --tp $T \\\n  --b\nEOF",
    "captured": 'f() { echo "--tp $1"; }; S $(f 4) `echo --b` "$(basename /a/b)" $(printf %s- a b)',
    "captured text": "A=$(cat <<EOF\n--a 1\n--b\nEOF\n)\nS $A",
    "read": 'read -r -a A <<< "--a 1"; IFS=, read -r X Y <<< "2,3"; S "${A[@]}" $X $Y',
    "read loop": "while read -r a b; do S $a $b; done <<EOF\np 1\n\n\nd 2 3\nEOF",
    "read file": "printf 'SGLANG_A=1\\nSGLANG_B=2\\n' >v; while IFS== read -r k v; do "
    'export "$k=$v"; done <v; S; cat v | while read; do S $REPLY; done',
    "read twice": "{ read a; read -u 0 b; } < <(seq 2); mapfile -t C < <(seq 3); S $a $b ${C[@]}",
    "namerefs": "g() { local -n b=$1; b+=(--b); }; f() { local -n a=$1; a+=(--a); g a; }; "
    "A=(); f A; a=1; declare -n r=SGLANG_A; r=2; export r; S ${A[@]} $a $r",
    "unset items": 'A=(--a --b --c --d); unset "A[0]" A[1] "A[-1]"; S ${A[@]}; A[0]=--e; S ${A[@]}',
    "names by prefix": 'export SGLANG_A=1 SGLANG_B=2; S "${!SGLANG_@}"; unset ${!SGLANG_*}; S',
    "xargs": "echo --a 1 | xargs S --b; seq 2 | xargs -I{} S --c={}; seq 4 | xargs -n 2 S",
    "filtered file": "printf '# a\\nSGLANG_A=1\\n' >v; export $(grep -v '^#' v | xargs); S",
    "regex": "M=a-fp4; [[ $M =~ fp([[:digit:]]+)$ ]] && S ${BASH_REMATCH[1]}; "
    '[[ $M =~ "a.f" ]] || S',
    "printf to a variable": 'printf -v X "%s " --a --b; S $X',
    "comments": "S --a#b \\\n  `# why` \\\n  --c # --d\nA=(\n  --e # f\n  # --g\n)\nS ${A[@]}",
    "bystanders": 'echo S --a; pkill -0 -f "S --never" || true; S --b',
}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(tmp_path, script, name="launch.sh"):
    (tmp_path / name).write_text(script + "\n")
    return tmp_path / name


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_servers_get_what_bash_gives_them(name, tmp_path):
    text = re.sub(r"(?<![\w$])S(?![\w=])", SERVE, SCRIPTS[name])
    commands, unread = read_files([script := saved(tmp_path, text)], Reading("1.0.1"))
    assert (unread, os.listdir()) == ([], ["launch.sh"])
    read = [
        [
            [word for item in command.typed for word in item.words],
            {item.name: item.text for item in command.typed if item.name.startswith("SGLANG_")},
        ]
        for command in commands
    ]
    saved(tmp_path, RECORDER, "sglang").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "RECORD": str(tmp_path / "record")}
    subprocess.run(["bash", script], env=variables, check=True, capture_output=True)
    assert read == list(map(json.loads, dict.fromkeys((tmp_path / "record").open())))


def checked(tmp_path, script, *words):
    return run("check", "--json", saved(tmp_path, script), *words)


PAIR = f"{SERVE} --disaggregation-mode prefill &\n{SERVE} --disaggregation-mode decode"


def test_a_finding_points_at_the_line_that_holds_the_flag(tmp_path):
    (error,) = checked(tmp_path, f'D=(\n --tp 1\n {FP4}\n)\n{PAIR} "${{D[@]}}"').findings("error")
    assert error["place"].endswith("launch.sh:3")


@pytest.mark.parametrize(
    "script",
    [
        f'if [ "$1" = decode ]; then X={FP4}; else X=; fi\n{SERVE} $X --disaggregation-mode "$1"',
        f"case $ROLE in prefill) X=;; decode) X={FP4};; *) exit 1;; esac\n"
        f"{SERVE} $X --disaggregation-mode $ROLE",
        f"R=${{1:?role}}; X=; [[ $R == prefill ]] || X={FP4}\n{SERVE} $X --disaggregation-mode=$R",
    ],
)
def test_a_script_that_is_told_its_role_is_checked_in_both(script, tmp_path):
    result = checked(tmp_path, script)
    assert (result.json["deployments"], len(result.findings("error"))) == (1, 1)
    assert checked(tmp_path, script.replace(FP4, "")).status == 0


def test_a_mismatch_on_one_way_through_is_a_warning_until_the_variable_is_supplied(tmp_path):
    script = f'X=\nif [ "$FAST" = 1 ]; then X={FP4}; fi\n{PAIR} $X'
    (warning,) = checked(tmp_path, script).findings("warning")
    assert warning["message"].startswith("when $FAST is 1: prefill and decode disagree")
    assert checked(tmp_path, script, "--env", "FAST=1").status == 1
    assert checked(tmp_path, script, "--env", "FAST=0").json["findings"] == []


@pytest.mark.parametrize(
    ("words", "severity", "named", "supplied"),
    [
        ("$EXTRA", "warning", "$EXTRA", f"EXTRA={FP4}"),
        ('--trust-remote-code "${MORE[@]}"', "warning", "$MORE", f"MORE={FP4}"),
        ('"$@"', "warning", "$@", f"@=--port 1 {FP4}"),
        ("--tp $TP --attn-dp-size 4", "warning", "$TP", "TP=6"),
        ("--tp $N", "warning", "$N", "N=3"),
        ("--port $PORT", "note", "$PORT", None),
        ("--host $(hostname -i)", "note", "$(hostname -i)", None),
        ("--host <decode node>", "note", "<decode node>", None),
    ],
)
def test_an_unresolved_word_is_named_and_can_be_supplied(
    words, severity, named, supplied, tmp_path
):
    script = f"N=$(nvidia-smi -L | wc -l)\n{PAIR} {words}"
    (finding,) = checked(tmp_path, script).json["findings"]
    assert (finding["severity"], named in finding["message"]) == (severity, True)
    assert checked(tmp_path, script, "--strict").status == (severity == "warning")
    if supplied:
        assert f"--env {supplied.partition('=')[0]}=" in finding["message"]
        assert checked(tmp_path, script, "--env", supplied).status == 1


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"{STATE}=bf16\n{PAIR}", "Export it"),
        (f"export {STATE}=bf16\ndocker run image {SERVE}", "Pass it on"),
        (f"{PAIR}\n  {FP4}", "backslash"),
        (f"{PAIR}\npython mine.py --disaggregation-mode decode", "`python mine.py` is given"),
        (f"mine | xargs {SERVE}", "the input of xargs"),
        (f"echo --a | xargs -0 {SERVE}", "the input of xargs"),
        (f"declare -n a=$1\n{PAIR}", "`declare -n a=$1` is not followed"),
        (f'unset "A[$1]"\n{PAIR}', "`unset A[$1]` is not followed"),
        (f"source common.sh\n{PAIR}", "common.sh was not found"),
        (f"{PAIR} --config /etc/decode.yaml", "/etc/decode.yaml was not read"),
        (f"docker run --env-file vars image {SERVE}", "vars was not read"),
    ],
)
def test_what_does_not_reach_the_server_is_a_warning(script, cause, tmp_path):
    (warning,) = checked(tmp_path, script).findings("warning")
    assert cause in warning["message"]


@pytest.mark.parametrize(
    "decode",
    [
        f"docker run -e {STATE}=bf16 image COMMAND",
        f"{STATE}=bf16 docker run --env {STATE} image COMMAND",
        "docker run --env-file vars image COMMAND",
        "docker run -v $PWD:/cfg:ro image COMMAND --config /cfg/fp4.yaml",
        f"srun --export=ALL,{STATE}=bf16 COMMAND",
        f'ssh node "{STATE}=bf16 COMMAND"',
        f"ssh node <<EOF\nexport {STATE}=bf16\nCOMMAND\nEOF",
        f"tmux new -d -s d 'COMMAND {FP4}'",
        f"sudo {STATE}=bf16 COMMAND",
        'cd "$(dirname "${BASH_SOURCE[0]}")"; COMMAND --config fp4.yaml',
        f"cat >/run/d.yaml <<EOF\n{FP4[2:]}: true\nEOF\nCOMMAND --config /run/d.yaml",
        "export $(cat vars); COMMAND",
        f"./launch {FP4}",
    ],
)
def test_a_setting_is_followed_through_other_programs(decode, tmp_path):
    saved(tmp_path, f"{STATE}=bf16", "vars")
    saved(tmp_path, f"{FP4[2:]}: true", "fp4.yaml")
    prefill, command = PAIR.split("\n")
    saved(tmp_path, f'#!/usr/bin/env bash\n{command} "$@"', "launch")
    (error,) = checked(tmp_path, f"{prefill}\n{decode.replace('COMMAND', command)}").findings(
        "error"
    )
    assert "disagree" in error["message"]


def test_a_folders_scripts_pair_and_what_they_source_is_no_server_of_its_own(tmp_path):
    saved(tmp_path, f'{SERVE} --disaggregation-mode "$@"', "serve.sh")
    saved(tmp_path, "./serve.sh prefill", "prefill.sh")
    saved(tmp_path, f"./serve.sh decode {FP4}", "decode.sh")
    saved(tmp_path, "echo 'not ours", "other.sh")
    result = run("check", "--json", tmp_path)
    assert (result.status, result.json["deployments"]) == (1, 1)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"{SERVE} '", "launch.sh:1: not valid shell"),
        ("echo hello", "no SGLang server is started"),
        ("f() { f; }; f", "nest over the limit"),
        ("A=x; for i in {1..99}; do A=$A$A; done", "grows over the limit"),
        ("for i in {1..99}; do for j in {1..999}; do A=1; done; done", "steps"),
        ("echo " + "$(" * 2000 + ")" * 2000, "launch.sh:1"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_script(script, cause, tmp_path):
    run("check", saved(tmp_path, script)).assert_refused(cause)
