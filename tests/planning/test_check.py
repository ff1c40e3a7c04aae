import pytest
import yaml
from support.commands import run

ONLINE = "SGLANG_OPT_USE_ONLINE_COMPRESS"
MTP = "--speculative-algo EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1"
RECIPE = f"""\
model:
  path: deepseek-v4-pro  # café
backend:
  prefill_environment:
    {ONLINE}: "1"
  sglang_config:
    prefill: &common
      tensor-parallel-size: 8
      watchdog-timeout: 5
    decode:
      <<: *common
      max_running_requests: 64
"""


@pytest.fixture
def saved(tmp_path):
    def save(text, name="recipe.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def pasted(prefill, decode, *more):
    return run("check", "--json", "--prefill", prefill, "--decode", decode, *more)


def test_the_shared_recipes(shared_data):
    result = run("check", "--json", shared_data / "recipes")
    assert (result.status, result.json["deployments"]) == (1, 28)
    (error,) = result.findings("error")
    assert error["place"].endswith("8k1k__disagg-gb200-1p4d-dep8-tp8-10-c64.yaml:57")
    assert "online c128" in error["message"]
    for note in (note["message"] for note in result.findings("note")):
        assert "both sides need the plugin" in note or "the same --context-length" in note
    assert all(": SGLang " in warning["message"] for warning in result.findings("warning"))
    sources = {runtime["source"]: runtime["release"] for runtime in result.json["runtimes"]}
    assert sources == {"image": "0.5.21", "dynamo": "0.5.21", "default": "1.0.1"}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RECIPE, "utf-8"),
        (RECIPE.replace("\n", "\r\n"), "utf-8-sig"),
        (RECIPE, "utf-16"),
        (RECIPE.replace(": 8", ": '8'") + "---\n", "cp1252"),
        *((RECIPE.replace('"1"', word), "utf-8") for word in ("true", "'True'", "y", "ON", "1")),
    ],
)
def test_a_recipe_as_people_save_it(saved, text, encoding):
    result = run("check", "--json", path := saved(text, encoding=encoding))
    assert result.status == 1
    assert [finding["place"] for finding in result.json["findings"]] == [f"{path}:5"]


def test_variants_are_merged_zipped_and_named(saved):
    def backend(**sections):
        return {"backend": sections}

    document = {
        "base": yaml.safe_load(RECIPE),
        "override_fixed": backend(prefill_environment={ONLINE: None}),
        "override_same": {"name": "x"},
        "zip_override_sweep": backend(
            decode_environment={ONLINE: ["1"]},
            sglang_config={"decode": {"attn-dp-size": [2, 3, 4]}},
        ),
    }
    result = run("check", "--json", saved(yaml.safe_dump(document)))
    assert result.json["deployments"] == 5
    assert [error["variants"] for error in result.findings("error")] == [
        ["override_same"],
        ["zip_override_sweep[1]"],
    ]


def test_roles_the_global_environment_and_the_gpu_type(saved):
    fp4 = {"args": {"enable-deepseek-v4-fp4-indexer": True}}
    roles = {"prefill": fp4 | {"env": {ONLINE: "1"}}, "decode": fp4}
    recipe = {"engine": "sglang", "roles": roles, "environment": {ONLINE: "0"}}
    for card, status in (("gb300", 0), ("h200", 1)):
        path = saved(yaml.safe_dump(recipe | {"resources": {"gpu_type": card}}))
        assert run("check", path).status == status


def test_two_config_files_in_either_order(saved):
    prefill = saved("tp: 8\ndisaggregation-mode: prefill\n", "p.yaml")
    decode = saved("disaggregation_mode: decode\ndisaggregation-transfer-backend: nixl", "d.yaml")
    result = run("check", decode, prefill)
    assert result == run("check", prefill, decode)
    assert f"{decode}:2: error: prefill and decode disagree on the transfer backend" in result.out
    overridden = f"--config {decode} --disaggregation-transfer-backend=mooncake_tcp"
    assert pasted(str(prefill), overridden).status == 0


def test_a_pasted_command_is_read_and_not_run(tmp_path):
    prefill = (
        f"# the node's prefill\r\nexport {ONLINE}=1; A=$(touch {tmp_path}/ran) \\ \r\n"
        "  python3 -m sglang.launch_server --model-path $MODEL \\\n --tp=8 # --tp 3\n | tee log"
    )
    assert pasted(prefill, f"docker run -e {ONLINE}=yes --pp 5 x sglang serve --tp 4").status == 0
    assert pasted(prefill, "--tp 4").status == 1
    assert pasted(prefill, f"srun -N 1 bash -c '{ONLINE}=1 sglang serve --tp 4'").status == 0
    assert pasted(prefill, f"{ONLINE}=1 sh -c 'sglang serve --tp 4 --dcp-size 2'").status == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("prefill", "decode", "severity", "cause"),
    [
        ("--enable-deepseek-v4-fp4-indexer", "", "error", "indexer format"),
        ("", "SGLANG_DSV4_COMPRESS_STATE_DTYPE=bf16", "error", "state dtype"),
        ("SGLANG_DSV4_KV_LAYOUT=v41", "", "error", "the KV layout"),
        ("SGLANG_DSV4_KV_LAYOUT=auto", "", "warning", "on SM100 GPUs"),
        ("--model deepseek-ai/DeepSeek-V4-Pro", "--model /x/dsv4-flash", "error", "layers"),
        (MTP, "", "error", "speculation"),
        ("", MTP, "note", "both sides need the plugin"),
        ("", "--speculative-algorithm DSPARK", "error", "speculation"),
        ("--tp 4", "--tp 6", "error", "no partner"),
        ("", "--pp-size 2", "error", "pipeline stages"),
        ("", "--attn-cp-size 2", "error", "context-parallel"),
        ("SGLANG_DISAGGREGATION_ALL_CP_RANKS_TRANSFER=1 --attn-cp-size 2", "", "error", "share"),
        ("--disaggregation-mode decode", "", "error", "whose role is prefill"),
        ("--enable-hicache --hicache-size 160", "", "error", "--enable-dsv4-pools"),
        ("--enable-dsv4-pools", "", "note", "only one side"),
        ("--hicache-ratio 2", "", "warning", "no effect"),
        ("--dsv4-pools-indexer", "", "warning", "no effect"),
        ("--enable-heirarchical-cache", "", "warning", "mean --enable-hierarchical-cache?"),
        ("SGLANG_OPT_USE_ONLINE_COMPRES=1", "", "warning", f"mean {ONLINE}?"),
        ("--tensor-parallel-size 4", "", "warning", "one setting"),
        ("--dp 8 --enable-dp-attention", "", "warning", "--attn-dp-size 8 in place"),
    ],
)
def test_one_finding_for_one_slip(prefill, decode, severity, cause):
    result = pasted(f"--tp 8 {prefill}", f"--tp 8 {decode}")
    (finding,) = result.json["findings"]
    assert (finding["severity"], result.status) == (severity, severity == "error")
    assert cause in finding["message"]


@pytest.mark.parametrize(
    ("flags", "ratio", "needed"),
    [
        ("--disable-radix-cache", 0.1, "2,560"),
        ("--disable-radix-cache", 0.16, None),
        ("--disable-radix-cache --context-length 1024", 0.1, None),
        ("--disable-radix-cache --enable-dsv4-pools", 0.1, None),
        ("--disable-radix-cache --enable-dsv4-pools --dsv4-pools-disable window-fit", 0.1, "2,560"),
        ("", 0.1, None),
        ("--enable-dsv4-pools", 0.04, "768"),
    ],
)
def test_a_swa_pool_that_would_hang_the_server(flags, ratio, needed):
    sizes = f"--chunked-prefill-size 1024 --max-total-tokens 16384 --swa-full-tokens-ratio {ratio}"
    errors = [error["message"] for error in pasted(f"{flags} {sizes}", sizes).findings("error")]
    assert [f"fewer than {needed} a long" in error for error in errors] == [True] * bool(needed)
    if "--enable-dsv4-pools" in flags:
        planned = run(
            "plan", "--model=flash", *f"{flags} {sizes}".replace("--enable-dsv4-pools", "").split()
        )
        assert (planned.status, all(e in planned.err for e in errors)) == (2 * bool(needed), True)


def test_the_target_release_decides():
    def messages(flags, release):
        return " ".join(
            f["message"] for f in pasted(flags, flags, "--sglang", release).json["findings"]
        )

    assert messages("--tp 8 --dp 8 --enable-dp-attention", "0.5.21") == ""
    assert "Write --dp-size 8 --enable-dp-attention" in messages(
        "--tp 8 --attn-dp-size 8", "0.5.21"
    )
    assert "page counts" in messages("--disaggregation-transfer-backend nixl", "0.5.21")
    assert "needs SGLang 1.0.1" in messages("--enable-dsv4-pools --dsv4-pools-indexer", "0.5.23")


@pytest.mark.parametrize(
    ("cause", "release", "is_refused"),
    [
        ("--enable-encoder-swa-bounded-replay", "1.0.1", False),
        ("--enable-encoder-swa-bounded-replay", "0.5.23", True),
        ("SGLANG_HUGEPAGE_SIZE=2MB", "1.0.1", True),
    ],
)
def test_a_size_is_refused_where_sglang_builds_the_host_tier(cause, release, is_refused):
    both = "--model deepseek-ai/DeepSeek-V4.1-Flash --tp 4 --enable-dsv4-pools"
    prefill = f"{cause} {both} --max-running-requests 64 --enable-hierarchical-cache"
    for sizing, is_error in (("--hicache-size 100", is_refused), ("--hicache-ratio 2", False)):
        errors = pasted(f"{prefill} {sizing}", both, "--sglang", release).findings("error")
        assert ["no size in GB" in error["message"] for error in errors] == [True] * is_error


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/mnt/dsv4/prod/DeepSeek-V4-Flash", 0),
        ("/hub/models--deepseek-ai--DeepSeek-V4-Flash/snapshots/1f", 0),
        ("/model/", 0),
        ("/mnt/dsv4/pro", 1),
        ("/mnt/dsv4/Qwen3-32B --served-model-name DeepSeek-V4-Flash", 2),
        ("/mnt/ckpt --served-model-name DeepSeek-V4-Flash", 0),
        ("/mnt/ckpt", 2),
    ],
)
def test_a_model_by_its_name(path, status):
    assert pasted(f"--model-path {path}", "--model-path flash").status == status


def test_model_overrides_the_recipes(saved):
    path = saved(RECIPE.replace("deepseek-v4-pro", "deepseek-r1").replace('"1"', '"0"'))
    run("check", path).assert_refused("not DeepSeek-V4")
    assert run("check", path, "--model", "flash").status == 0


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
)
BAD_FILES = {
    "100,000 values": BOMB,
    "with its aliases": MERGE_BOMB,
    "holds itself": "a: &a [*a]",
    "nest": "[" * 5000,
    "over the limit of 4 MiB": "#" * (5 << 20),
    "not plain data": "a: !!python/object/apply:os.system [exit]",
    ":2: not valid YAML": "a:\n\tb: 1",
    "escape": 'x: "\\UFFFFFFFF"',
    "0 YAML documents": "",
    "not a text file": "\x7fELF\0",
    "expected `name: value`": "- a",
    "neither an srt-slurm recipe": "colour: red",
    "has no decode flags": RECIPE.partition("    decode:")[0],
    ":8: --tensor-parallel-size must be a whole number": RECIPE.replace(": 8", ": -8"),
    "must be 1 or 0": RECIPE.replace('"1"', "maybe"),
    "for vllm": RECIPE + "  type: vllm",
    "not DeepSeek-V4": RECIPE.replace("v4-pro", "v3.2"),
    "lengths [2, 3]": "base: {}\nzip_override_a: {x: [1, 2], y: [1, 2, 3]}",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file(saved, cause):
    run("check", saved(BAD_FILES[cause])).assert_refused(cause)


def test_a_bad_file_does_not_hide_the_others_findings(saved):
    result = run("check", saved("", "empty.yaml"), saved(RECIPE))
    assert result.status == 2
    assert "online c128" in result.out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("--tp '8", "quotes"),
        ("--tp $TP", "not expanded"),
        ("--tp --pp 1", "needs a value"),
        ("\u2013tp 8", "typographic dash"),
        ("", "no flag"),
        ("--enable-dsv4-pools --dsv4-pools-disable all", "cannot turn off"),
        ("--x " * 20000, "64 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_command(command, cause):
    pasted(command, "--tp 8").assert_refused(cause)


@pytest.mark.parametrize("prompt", ["$ ", "(venv) me@node-1:~/x$ ", "[root@node x]# "])
def test_a_pasted_prompt_is_no_part_of_the_command(prompt):
    command = "sglang serve --model-path flash \\\n> --tp 8"
    prefill = f"{prompt}export {ONLINE}=1\n{prompt}{command}"
    assert pasted(prefill, f"{ONLINE}=1 sglang serve flash --tp 8").json["findings"] == []
