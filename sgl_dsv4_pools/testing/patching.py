"""Changing a module as it is imported, which reaches every process that SGLang spawns."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]


def patch_on_import(patches: Mapping[str, Patch]) -> None:
    sys.meta_path.insert(0, _PatchOnImport(patches))


class _PatchOnImport:
    def __init__(self, patches: Mapping[str, Patch]) -> None:
        self._patches = patches
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            self._patches[name](module)

        loader.exec_module = execute_and_patch
        return spec
