"""The managers that SGLang constructs: all that differs between NIXL and Mooncake."""

import importlib
from typing import Any


def manager_class(backend: str) -> Any:
    return importlib.import_module(f"{__name__}.{backend}").Manager
