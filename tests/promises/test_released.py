"""What a released version documents keeps working. `released.json` may only ever grow.

The keys of `pair` and `bench`, and the metrics, are held against it where those run.
"""

import importlib.metadata
import shlex

import pytest
from support.commands import run
from support.surface import RELEASED, keys_of, options_of, parameters_of

from sgl_dsv4_pools import Layout
from sgl_dsv4_pools.config.flags import OPTIONS, read_settings
from sgl_dsv4_pools.geometry.model import PRESETS
from sgl_dsv4_pools.pd import bootstrap
from sgl_dsv4_pools.protocol import messages
from sgl_dsv4_pools.protocol.description import Description, mismatch


@pytest.mark.parametrize(("path", "released"), RELEASED["python"].items())
def test_python_names_take_their_arguments(path, released):
    now = parameters_of(path)
    if released is not None:
        known = released.split()
        assert now[: len(known)] == known
        assert all("=" in added for added in now[len(known) :])


def test_entry_points():
    points = importlib.metadata.distribution("sgl-dsv4-pools").entry_points
    loaded = {point.group: point.name for point in points if callable(point.load())}
    assert RELEASED["entry_points"].items() <= loaded.items()


def test_server_flags_their_twins_and_features():
    twins = {option.flag: option.variable for option in OPTIONS.values()}
    assert RELEASED["server_flags"].items() <= twins.items()
    features = RELEASED["features"].split()
    flags = {"--enable-dsv4-pools": "1", "--dsv4-pools-disable": ",".join(features)}
    assert read_settings(flags, {}).disabled == set(features)


@pytest.mark.parametrize(("command", "released"), RELEASED["options"].items())
def test_command_options(command, released):
    assert set(released.split()) <= set(options_of(command))


@pytest.mark.parametrize(("command", "released"), RELEASED["commands"].items())
def test_exit_codes_and_json_keys(command, released):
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
