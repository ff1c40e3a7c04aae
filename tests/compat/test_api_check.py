"""What start-up checks is what the code uses, no less and no more."""

import ast
import colorsys
import ctypes
import importlib
import inspect
import os
import pkgutil
import re
import subprocess
import sys
from argparse import ArgumentParser
from array import array
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from http.client import HTTPConnection
from io import FileIO
from logging import Logger
from pathlib import Path
from random import Random
from selectors import DefaultSelector
from socket import socket
from struct import Struct
from threading import Condition, Event, Thread
from urllib.parse import SplitResult

import numpy as np
import pytest
import sglang
import torch
from fastapi import FastAPI
from prometheus_client import Gauge
from requests import Response
from sglang.srt.plugins.hook_registry import HookRegistry
from support import ROOT

from sgl_dsv4_pools.compat import api_check
from sgl_dsv4_pools.compat.api_check import (
    DECLARATIONS,
    Declaration,
    StartupError,
    apply_hook,
    attribute_names,
    members,
)
from sgl_dsv4_pools.compat.dynamo import BRIDGE, WORKER_ROUTES
from sgl_dsv4_pools.compat.model import MODEL_RUNNER
from sgl_dsv4_pools.compat.server import READY_ROUTE
from sgl_dsv4_pools.config.features import FEATURES

api_check.load_declarations()

PACKAGE, SGLANG = ROOT / "sgl_dsv4_pools", Path(sglang.__file__).parent


def files_of(packages):
    return [path for name in packages.split() for path in (PACKAGE / name).rglob("*.py")]


SERVING = files_of("device pools pd routing hicache indexer sharding verify plugin")
USERS = [*SERVING, PACKAGE / "compat" / "sglang_0_5.py", PACKAGE / "compat" / "dynamo.py"]
DECLARED_PATHS = {
    ".".join(parts[:count])
    for declared in DECLARATIONS
    for path in declared.paths
    for parts in (f"{path}.{name}".split(".") for name in ("", *members(declared.protocol)))
    for count in range(1, len(parts) + 1)
}
DECLARED = {path.rpartition(".")[2] for path in DECLARED_PATHS}
# The attributes of these are not SGLang's, though it may have some of the same names.
OTHER_TYPES = (
    *(int, str, bytes, dict, list, set, range, array, deque, memoryview, partial, Path, re.Pattern),
    *(property, FileIO),
    *(ArgumentParser, ExitStack, Logger, OSError, Random, Struct, ctypes.CFUNCTYPE(None)),
    *(Condition, Event, Future, Thread, ThreadPoolExecutor),
    *(DefaultSelector, FastAPI, Gauge, HTTPConnection, Response(), SplitResult, socket),
    *(np.ndarray, torch.Tensor, torch.nn.Module),
    *(torch.cuda, torch.cuda.CUDAGraph, torch.cuda.Event, torch.cuda.Stream),
)
OF_OTHER_LIBRARIES = {
    *(name for kind in OTHER_TYPES for name in dir(kind)),
    *("_replace", "_asdict", "_max_workers", "mmap"),  # Python's and libc's
    *("id", "location", "pci_bus_id", "uuid", "function", "num_warps"),  # CUDA's and Triton's
    *("transfer", "code"),  # NIXL's and Mooncake's
    *("available", "fd", "agent", "architectures"),  # psutil's, NIXL's and Transformers'
    "handler",  # aiohttp's
}
# Reading these is their check. The first asks the GPU, and no server loads the sharding library.
READ_AT_START = {"is_sm120", "_sm120_sparse_decode_fwd", "flash_mla_sparse_decode_triton"}


def imports_of(tree):
    """The dotted path of each name that a module imports."""
    paths = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            paths |= {
                (alias.asname or alias.name).split(".")[0]: alias.name for alias in node.names
            }
        elif isinstance(node, ast.ImportFrom):
            paths |= {
                alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names
            }
    return paths


def imported_path(node, imports):
    """For an expression such as `KVPoll.Failed`, and None for one that starts with no import."""
    if isinstance(node, ast.Attribute) and (owner := imported_path(node.value, imports)):
        return f"{owner}.{node.attr}"
    return imports.get(node.id) if isinstance(node, ast.Name) else None


def attributes_in(tree):
    """Those that are read, set or asked for, on objects whose class the source does not show."""
    imports = imports_of(tree)
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) if name.isupper() and isinstance(node.value, ast.Name):
                pass  # a constant of a class that the module imports or defines
            case ast.Attribute(attr=name) if not imported_path(node, imports):
                yield name
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                yield name


def defined_in(source):
    """The methods and attributes of a file's classes. Parsing all of SGLang would be slow."""
    patterns = (
        r"^    (?:async )?def (\w+)",
        r"^    (\w+(?:, \w+)*)(?:: | = ).*[^,\n]$",
        r"\bself\.(\w+)(?=: | = |, .* = )",
    )
    found = (names for pattern in patterns for names in re.findall(pattern, source, re.M))
    return {name for names in found for name in names.split(", ")}


@cache
def sglangs_names():
    return {name for path in SGLANG.glob("srt/**/*.py") for name in defined_in(path.read_text())}


@cache
def our_names():
    files = (*SERVING, *files_of("geometry config protocol kernels"), PACKAGE / "compat/feature.py")
    return {name for path in files for name in defined_in(path.read_text())}


def undeclared_in(source):
    """An attribute is known by name alone, so one that we or a library also define is missed."""
    tree = ast.parse(source)
    imports = imports_of(tree)
    paths = {*imports.values(), *(imported_path(node, imports) for node in ast.walk(tree))}
    paths = {path for path in paths if path and re.match(r"sglang\.[^_]", path)}
    names = {
        name for name in attributes_in(tree) if name in sglangs_names() or re.match("_[^_]", name)
    }
    undeclared = (paths - DECLARED_PATHS) | (names - DECLARED - our_names())
    excepted = OF_OTHER_LIBRARIES | READ_AT_START
    return {name for name in undeclared if name.rpartition(".")[2] not in excepted}


def test_every_name_that_we_use_is_declared():
    found = {str(path.relative_to(PACKAGE)): undeclared_in(path.read_text()) for path in USERS}
    lines = [f"{file}: {sorted(names)}" for file, names in found.items() if names]
    assert not lines, "Declare these in compat/:\n" + "\n".join(lines)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("req.fill_ids_of_ours, req.routing_key", "routing_key"),
        ("req.routing_key = None", "routing_key"),
        ("getattr(req, 'routing_key', None)", "routing_key"),
        ("req._never_heard_of", "_never_heard_of"),
        ("get_memory().radix_eviction_policy", "radix_eviction_policy"),
        ("from sglang.srt.utils import is_npu", "sglang.srt.utils.is_npu"),
        ("from sglang.srt import utils; utils.is_npu()", "sglang.srt.utils.is_npu"),
    ],
)
def test_an_undeclared_name_is_found(source, name):
    assert undeclared_in(source) == {name}


def test_every_name_that_a_subclass_takes_over_is_declared():
    """SGLang would pass over a method or attribute of ours whose name it no longer uses."""
    names = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in SERVING)
    taken_over = {
        name
        for module in map(importlib.import_module, names)
        for _, ours in inspect.getmembers(module, inspect.isclass)
        if ours.__module__ == module.__name__
        for base in ours.__mro__
        if base.__module__.startswith("sglang.")
        for name in defined_in(inspect.getsource(ours))
        if not name.startswith("__") and name in {*vars(base), *attribute_names(base)}
    }
    assert len(taken_over) > 50
    assert taken_over - DECLARED == set()


def test_every_feature_finds_the_names_that_it_uses():
    api_check.require_api(
        [*FEATURES, MODEL_RUNNER, READY_ROUTE, BRIDGE, WORKER_ROUTES], sglang.__version__
    )


def test_every_declared_name_is_used():
    """A class may be declared only for its members."""
    compat = [PACKAGE / "compat" / "checksum.py"]
    source = "".join(path.read_text() for path in (*USERS, *files_of("config"), *compat))
    words = set(re.findall(r"\w+", f"{source} {source.replace('--', ' ').replace('-', '_')}"))
    wanted = {name for declared in DECLARATIONS for name in members(declared.protocol)}
    for declared in DECLARATIONS:
        if declared.protocol is None:
            wanted.update(path.rpartition(".")[2] for path in declared.paths)
    assert wanted - words - {"__len__"} == set()


def test_a_declaration_holds_for_its_releases():
    declared = Declaration(None, (), ("host",), since="0.5.23", before="1")
    releases = ("0.5.21", "0.5.23", "1.0.1", "0.0.0.dev0")
    assert [r for r in releases if declared.is_needed(["host"], r)] == ["0.5.23"]
    assert not declared.is_needed(["pairing"], "0.5.23")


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
        "from sgl_dsv4_pools.compat import api_check\n"
        f"api_check.require_api({way_out.split(',')}, '1.1.0')"
    )
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "PYTHONDONTWRITEBYTECODE": "1"}
    run = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True
    )
    assert (
        f"{name} is gone. Use a tested release, or pass --dsv4-pools-disable {way_out}."
        in run.stderr
    )


@pytest.mark.parametrize(
    ("path", "feature", "way_out"),
    [
        ("managers.req.Req.finished", "early-send", "pass --dsv4-pools-disable early-send"),
        ("environ.Envs.SGLANG_TEST_RETRACT", "retraction", "pass --dsv4-pools-disable retraction"),
        ("arg_groups.fields.parallel.Parallel.attn_tp_size", "pools", "start without --enable"),
        ("entrypoints.http_server.get_global_state", READY_ROUTE, "start without --enable"),
    ],
)
def test_a_release_that_lacks_a_public_name_is_stopped(monkeypatch, path, feature, way_out):
    owner, _, name = path.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(f"sglang.srt.{owner}"), name)
    with pytest.raises(StartupError, match=f"{name} is gone.* or {way_out}"):
        api_check.require_api([feature], "1.1.0")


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
