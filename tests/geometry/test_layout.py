import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sgl_dsv4_pools
from sgl_dsv4_pools import CacheOptions, ConfigError, Entry, Layout
from sgl_dsv4_pools.geometry.model import PRESETS, load_model

CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],
    "head_dim": 512,
    "index_head_dim": 128,
}


def test_importing_the_package_or_its_command_loads_no_heavy_package():
    code = (
        "import sys, sgl_dsv4_pools.cli.main; print({'torch', 'sglang', 'numpy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_public_names():
    names = ["CacheOptions", "ConfigError", "Entry", "Layout", "physical_page_count"]
    assert sgl_dsv4_pools.__all__ == names


@pytest.mark.parametrize(
    ("name", "count", "size"), [("flash", 62, 998_208), ("pro", 91, 1_430_208)]
)
def test_presets(name, count, size):
    layout = Layout.from_config(name)
    assert (len(layout.kv_entries), layout.page_bytes) == (count, size)


@pytest.mark.parametrize("name", ["Flash", "Pro"])
def test_presets_are_the_published_configs(shared_data, name):
    assert load_model(shared_data / f"configs/DeepSeek-V4-{name}.json") == PRESETS[name.lower()]


def test_entries_come_in_wire_order():
    layout = Layout.from_config(CONFIG, CacheOptions(indexer_format="fp4"))
    assert layout.kv_entries == (
        Entry("c4", 1, 37_440, "kv"),
        Entry("c4_indexer", 1, 4_352, "kv"),
        Entry("c128", 2, 1_728, "kv"),
    )
    names = [entry.name for entry in layout.state_entries]
    assert names == [*["window"] * 3, "c4_state", "c4_indexer_state", "c128_state"]


def test_mtp_adds_state_only():
    plain, mtp = (Layout.from_config("flash", CacheOptions(draft_tokens=n)) for n in (0, 4))
    assert mtp.kv_entries == plain.kv_entries
    assert len(mtp.state_entries) == len(plain.state_entries) + 1
    assert mtp.state_entries[-1] == Entry("draft_window", 43, 149_760, "draft")


@given(st.sets(st.integers(1, 60), max_size=4))
def test_pipeline_stages_share_out_the_entries(cuts):
    def entries(layers):
        layout = Layout.from_config("pro", CacheOptions(layers=layers, draft_tokens=4))
        return [*layout.kv_entries, *layout.state_entries]

    bounds = [0, *sorted(cuts), 61]
    staged = [entry for stage in map(range, bounds, bounds[1:]) for entry in entries(stage)]
    assert sorted(staged, key=repr) == sorted(entries(None), key=repr)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    typed = CONFIG | {"num_hidden_layers": "3", "head_dim": 512.0, "compress_ratios": ["0", 4, 128]}
    text = json.dumps(typed, indent=1, sort_keys=True).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert Layout.from_config(tmp_path) == Layout.from_config(CONFIG)


def test_a_nested_v41_config():
    text = CONFIG | {"compress_ratios": [2, 2, 1], "kv_source_layer_ids": [0, 2]}
    layout = Layout.from_config({"architectures": ["DeepseekV41ForCausalLM"], "text_config": text})
    owners = [(entry.name, entry.layer) for entry in layout.kv_entries]
    assert owners == [("c1", 2), ("c1_indexer", 2), ("c2", 0), ("c2_indexer", 0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "LlamaForCausalLM.*not DeepSeek-V4"),
        ({"compress_ratios": None}, "compress_ratios is missing"),
        ({"compress_ratios": "0,4"}, "must be a list"),
        ({"compress_ratios": [0, 4]}, "2 items for 3 layers"),
        ({"compress_ratios": [0, 4, 8]}, "layer 2 has compress ratio 8"),
        ({"compress_ratios": [0, 4, 2]}, "no source layer"),
        ({"num_hidden_layers": -3}, "num_hidden_layers must be a whole number"),
        ({"num_hidden_layers": 10**400}, "num_hidden_layers must be a whole number"),
        ({"head_dim": 256}, "head_dim is 256"),
    ],
)
def test_a_bad_config_is_named(change, message):
    with pytest.raises(ConfigError, match=message):
        Layout.from_config(CONFIG | change)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("[" * 10**5, "not valid"),
        (" " * 5_000_000, "4 MiB"),
    ],
    ids=["cut", "list", "deep", "huge"],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Layout.from_config(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"indexer_format": "int8"},
        {"compressed_kv_layout": "fp4"},
        {"draft_tokens": -1},
        {"layers": range(40, 44)},
        {"layers": range(0)},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match="got"):
        Layout.from_config("flash", CacheOptions(**options))
