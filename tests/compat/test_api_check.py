"""What start-up checks is what the code uses, no less and no more."""

import ast
import colorsys
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sglang
from sglang.srt.plugins.hook_registry import HookRegistry
from support import ROOT

from sgl_dsv4_pools.compat import api_check
from sgl_dsv4_pools.compat.api_check import (
    DECLARATIONS,
    Declaration,
    StartupError,
    apply_hook,
    members,
)
from sgl_dsv4_pools.config.features import FEATURES

api_check.load_declarations()

PACKAGES = (
    "device",
    "pools",
    "pd",
    "routing",
    "hicache",
    "indexer",
    "sharding",
    "verify",
    "plugin",
)
SERVING = [path for name in PACKAGES for path in (ROOT / "sgl_dsv4_pools" / name).rglob("*.py")]
ADAPTER = ROOT / "sgl_dsv4_pools" / "compat" / "sglang_0_5.py"
NODES = [node for path in (*SERVING, ADAPTER) for node in ast.walk(ast.parse(path.read_text()))]
DECLARED = {name for declared in DECLARATIONS for name in members(declared.protocol)}
OF_PYTHON = {"_replace", "_asdict", "_max_workers"}
# Importing these is their check: one is NIXL's, and no server loads the sharding library's.
OF_A_LIBRARY = {"_bindings", "_sm120_sparse_decode_fwd"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def test_every_private_name_that_is_not_ours_is_declared():
    attributes = [node for node in NODES if isinstance(node, ast.Attribute)]
    ours = {node.name for node in NODES if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in attributes if isinstance(node.ctx, ast.Load)} - ours
    used |= {
        alias.name for node in NODES if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    assert set(filter(is_private, used)) - DECLARED - OF_PYTHON - OF_A_LIBRARY == set()


def test_every_private_method_that_we_override_is_declared():
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SERVING)
    overridden = {
        name
        for module in map(importlib.import_module, names)
        for _, ours in inspect.getmembers(module, inspect.isclass)
        if ours.__module__ == module.__name__
        for base in ours.__mro__
        if base.__module__.startswith("sglang.")
        for name, value in vars(ours).items()
        if is_private(name) and callable(value) and name in vars(base)
    }
    assert len(overridden) > 15
    assert overridden - DECLARED == set()


def test_every_feature_finds_the_names_that_it_uses():
    api_check.require_api(FEATURES, sglang.__version__)


def test_every_declared_name_is_used():
    words = set(re.findall(r"\w+", "".join(path.read_text() for path in (*SERVING, ADAPTER))))
    assert DECLARED - words == set()


@pytest.mark.parametrize(
    ("file", "name", "way_out"),
    [
        ("disaggregation/common/conn.py", "_deferred_abort_ack_tracker", "handoff,pairing"),
        ("mem_cache/unified_radix_cache.py", "_execute_kv_backup", "host"),
    ],
    ids=["attribute", "method"],
)
def test_a_release_that_renames_one_is_stopped(tmp_path, file, name, way_out):
    subprocess.run(["cp", "-rs", Path(sglang.__file__).parent, tmp_path], check=True)
    renamed = tmp_path / "sglang" / "srt" / file
    source = renamed.read_text().replace(name, "_renamed")
    renamed.unlink()
    renamed.write_text(source)
    script = (
        "from sgl_dsv4_pools.testing.weightless.adaptations import install; install()\n"
        "from sgl_dsv4_pools.compat import api_check; api_check.load_declarations()\n"
        "from sgl_dsv4_pools.compat.api_check import require_api\n"
        f"require_api({way_out.split(',')}, '1.1.0')"
    )
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    run = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True
    )
    assert (
        f"{name} is gone. Use a tested release, or pass --dsv4-pools-disable {way_out}."
        in run.stderr
    )


class Colorsys:
    def rgb_to_hsv(self): ...
    def no_such_function(self): ...


@pytest.fixture
def described(monkeypatch):
    monkeypatch.setattr(api_check, "DECLARATIONS", [Declaration(Colorsys, ("colorsys",), ())])


def test_a_hook_that_does_not_apply_raises(described):
    with pytest.raises(StartupError, match=r"colorsys\.no_such_function did not apply"):
        apply_hook(Colorsys.no_such_function, "AFTER", print)


def test_a_target_that_another_plugin_has_hooked_is_hooked_too(described, monkeypatch):
    monkeypatch.setattr("colorsys.rgb_to_hsv", lambda: "stock")
    monkeypatch.setattr(HookRegistry, "_patched", {"colorsys.rgb_to_hsv"})
    apply_hook(Colorsys.rgb_to_hsv, "AFTER", lambda result: f"{result}, ours")
    assert colorsys.rgb_to_hsv() == "stock, ours"
