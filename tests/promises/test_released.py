"""What a released version documents keeps working. `released.json` may only ever grow.

The keys of `pair`, `verify`, `bench` and `/server_info`, the readiness route and the metrics are
held against it where those run.
"""

import importlib.metadata
import pkgutil
import shlex
from pathlib import Path
from typing import get_type_hints

import pytest
from support.commands import run
from support.surface import RELEASED, choices_of, keys_of, options_of, parameters_of

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.compat.api_check import attribute_names
from sgl_dsv4_pools.config.flags import OPTIONS, Settings, read_settings
from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.pd import bootstrap
from sgl_dsv4_pools.protocol import messages
from sgl_dsv4_pools.protocol.description import Description, mismatch
from sgl_dsv4_pools.testing.real.setup import SPOIL_FILE_VARIABLE
from sgl_dsv4_pools.testing.weightless.setup import BUDGET_VARIABLE, FLIP_FILE_VARIABLE


@pytest.mark.parametrize(("path", "released"), RELEASED["python"].items())
def test_python_names_take_their_arguments(path, released):
    now = parameters_of(path)
    if released is not None:
        known = released.split()
        assert now[: len(known)] == known
        assert all("=" in added for added in now[len(known) :])


@pytest.mark.parametrize(("path", "released"), RELEASED["python_attributes"].items())
def test_python_objects_have_their_attributes(path, released):
    found = pkgutil.resolve_name(path)
    assert set(released.split()) <= {*dir(found), *attribute_names(found)}


@pytest.mark.parametrize(("path", "released"), RELEASED["python_results"].items())
def test_python_results_have_their_fields(path, released):
    fields = get_type_hints(pkgutil.resolve_name(path))["return"]._fields
    assert list(fields[: len(released.split())]) == released.split()


def test_entry_points():
    points = importlib.metadata.distribution("sgl-dsv4-pools").entry_points
    loaded = {point.group: point.name for point in points if callable(point.load())}
    assert RELEASED["entry_points"].items() <= loaded.items()


def test_server_flags_their_variables_and_features():
    variables = {option.flag: option.variable for option in OPTIONS.values()}
    assert RELEASED["server_flags"].items() <= variables.items()
    features = RELEASED["features"].split()
    flags = {"--enable-dsv4-pools": "1", "--dsv4-pools-disable": ",".join(features)}
    assert read_settings(flags, {}).disabled == set(features)


def test_server_defaults():
    defaults = Settings()
    sizes = {
        "--dsv4-pools-staging-mb": defaults.staging_bytes,
        "--dsv4-pools-indexer-scratch-mb": defaults.scratch_bytes,
        "--dsv4-pools-retraction-mb": defaults.retraction_bytes,
    }
    changed = {"--dsv4-pools-staging-mb": 256}  # each has an upgrade step in the changelog
    expected = RELEASED["server_defaults_mib"] | changed
    assert {flag: size >> 20 for flag, size in sizes.items()} == expected


def test_the_test_models_variables():
    variables = {SPOIL_FILE_VARIABLE, FLIP_FILE_VARIABLE, BUDGET_VARIABLE}
    assert set(RELEASED["test_model_variables"].split()) <= variables


@pytest.mark.parametrize(("command", "released"), RELEASED["choices"].items())
def test_the_choices_of_command_options(command, released):
    choices = choices_of(command)
    for option, words in released.items():
        assert set(words.split()) <= choices[option]


@pytest.mark.parametrize(("command", "released"), RELEASED["options"].items())
def test_command_options(command, released):
    assert set(released.split()) <= set(options_of(command))


@pytest.mark.parametrize(("command", "released"), RELEASED["commands"].items())
def test_exit_codes_and_json_keys(command, released, monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)  # for trace.json
    result = run(*shlex.split(command))
    assert result.status == released["status"]
    assert set(released["keys"].split()) <= keys_of(result.out and result.json)


def test_the_handshakes_bytes():
    released, sender = RELEASED["handshake"], ("10.0.0.1", 7)
    hello, refusal = ([text.encode() for text in released[key]] for key in ("hello", "refusal"))
    ours = Description.of(Layout(PRESETS["flash"].first_layers(4)), backend="nixl")
    theirs = messages.decode(hello)
    assert theirs.description.fields.items() <= ours.fields.items()
    assert mismatch(ours, theirs.description) is None
    assert (theirs.sender, theirs.bounds, theirs.weights) == (sender, (9, (3, 4), 5), {})
    assert messages.encode_hello(theirs._replace(weights={"0": 1}))[: len(hello)] == hello
    assert messages.decode(refusal) == (sender, 12, "why")
    assert messages.encode_refusal(messages.decode(refusal)) == refusal
    assert released["route"] == bootstrap.PATH


def test_a_hello_with_weights_an_offer_and_a_shard():
    released = RELEASED["handshake"]
    frames = [*map(str.encode, released["whole_hello"]), bytes.fromhex(released["offer_hex"])]
    hello = messages.decode(frames)
    ours = Description.of(Layout(PRESETS["flash"].first_layers(4)), backend="nixl", kv_shards=2)
    assert hello.description.fields.items() <= ours.fields.items()
    assert (hello.weights, hello.shard) == ({"0": 1}, (1, 2))
    allocations = ((4096, 8192, b"h" * 64),)
    assert hello.offer == (1, b"m" * 16, b"g" * 16, b"n" * 16, 4096, allocations)
    assert messages.encode_hello(hello)[: len(frames)] == frames


def test_the_refusal_after_which_decode_registers_again():
    assert RELEASED["handshake"]["unknown_decode"] == messages.UNKNOWN_DECODE
