"""Declaring hooks on the methods that both of SGLang's connectors inherit."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from sgl_dsv4_pools.compat.api_check import Hook
from sgl_dsv4_pools.config.features import PAIRING

Stock = Callable[..., Any]  # SGLang's own method, bound to its object
Function = TypeVar("Function", bound=Callable[..., object])


class HookTable:
    def __init__(self) -> None:
        self.by_feature = defaultdict[str, list[Hook]](list)

    def replaces(self, method: object, feature: str = PAIRING) -> Callable[[Function], Function]:
        """The function is given SGLang's method first, and then that method's arguments."""

        def declare(function: Function) -> Function:
            def hook(stock: Stock, owner: object, *args: object, **kwargs: object) -> object:
                return function(partial(stock, owner), owner, *args, **kwargs)

            self.by_feature[feature].append((method, "AROUND", hook))
            return function

        return declare
