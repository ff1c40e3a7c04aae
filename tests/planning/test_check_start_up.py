"""What SGLang's parser takes, and what still keeps a server from serving."""

import pytest
import yaml
from support.commands import run

SERVE = "sglang serve deepseek-ai/DeepSeek-V4-Flash --tp 4"
V41 = SERVE.replace("V4", "V4.1")
LATE = f"{SERVE} --enable-dsv4-pools --disaggregation-decode-allocation-policy prefill_complete"
LATE_TIER = f"{LATE} --disaggregation-mode prefill --enable-hierarchical-cache"


@pytest.mark.parametrize(
    ("variable", "fix"),
    [
        ("SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE=1", "Use --engram-config"),
        ("SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW=1", "to SGLANG_OPT_RELEASE_PREFILL_SWA"),
        ("SGLANG_ENABLE_CP_V2=", "Remove it."),
        ("SGL_ENABLE_JIT_DEEPGEMM=0", "Rename it to SGLANG_ENABLE_JIT_DEEPGEMM"),
        ("SGLANG_DISAGGREGATION_WAITING_TIMEOUT=1e5", "Give a whole number"),
        ("SGLANG_LOG_GC=enabled", "Give 1 or 0"),
    ],
)
def test_a_refused_variable_is_a_warning_and_under_strict_an_error(variable, fix):
    line = ("check", "--json", "--server", f"{variable} {SERVE}")
    for words, severity in (((), "warning"), (("--strict",), "error")):
        (finding,) = run(*line, *words).json["findings"]
        assert (finding["severity"], fix in finding["message"]) == (severity, True)
    assert run(*line, "--strict", "--sglang", "0.5.21").status == 0


def test_variables_that_are_empty_unknown_or_another_programs_pass():
    variables = "SGLANG_LOG_GC= SGLANG_PORT=$PORT SGL_OURS=x"
    assert run("check", "--strict", "--server", f"{variables} {SERVE}").status == 0


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (f"{SERVE} --disaggregation-decode-enable-offload-kvcache", "work for DeepSeek-V4."),
        (f"{SERVE} --enable-lmcache --attn-dp-size 4", "cannot run with DP attention"),
        (f"{SERVE} --enable-unified-cache-external --disable-radix", "--disable-radix-cache"),
        (f"{SERVE} --retraction-policy priority", "needs --enable-priority-scheduling"),
        (f"{V41} --enable-two-batch-overlap", "work for DeepSeek-V4.1"),
        (f"{V41} --enable-encoder-swa-bounded-replay --enable-mixed-chunk", "mixed-chunk"),
        (LATE, "needs PD disaggregation"),
        (f"{LATE} --disaggregation-mode decode --disaggregation-decode-enable-radix", "radix"),
        (LATE_TIER, "not write_back"),
        (
            f"{LATE_TIER} --hicache-write-policy write_back --hicache-storage-backend file",
            "storage",
        ),
    ],
)
def test_settings_that_do_not_run_together(server, cause):
    (error,) = run("check", "--json", "--server", server).findings("error")
    assert cause in error["message"]


def test_a_switch_that_a_recipe_turns_off_is_off(tmp_path):
    flags = {"tp": 4, "enable_lmcache": False, "disable-radix-cache": True}
    flags |= {"enable-mixed-chunk": False}
    variables = {"SGLANG_ENABLE_DSV4_POOLS": "1", "SGLANG_DSV4_POOLS_SHARD_KV": "1"}
    server = {"args": flags, "env": variables}
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"roles": {"agg": server}}))
    assert run("check", "--json", path).findings("error") == []


@pytest.mark.parametrize(
    ("prefill", "decode", "severity"),
    [
        ("--context-length 16384", "", "warning"),
        ("--context-length 32k", "--context-length 16k", "note"),
        ("--context-length 16Ki", "--context-length 16384", None),
        ("--context-length 1048576", "", None),
        ("--context-length 16384", "--context-length $LENGTH", None),
    ],
)
def test_context_lengths_that_differ(prefill, decode, severity):
    pair = ("--prefill", f"{SERVE} {prefill}", "--decode", f"{SERVE} {decode}")
    findings = run("check", "--json", *pair).json["findings"]
    found = [f["severity"] for f in findings if "the same --context-length" in f["message"]]
    assert found == ([severity] if severity else [])
