"""Checking SGLang against our Protocols, and hooking it so that a failure is not swallowed.

A Protocol in this package lists what we use of one of SGLang's classes or modules. mypy holds
our code to it, and start-up holds SGLang to it. A method's parameters must be the same, or
begin the same where ours end in `*args` or `**kwargs`. `constructor` stands for `__init__`, which
Python 3.10 takes away from a Protocol.

`requires` lists the names that need only exist: imports, constants, settings and enum members.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from sgl_dsv4_pools.config.features import OPTIONAL_FEATURES
from sgl_dsv4_pools.config.releases import is_at_least

Hook = tuple[object, str, Callable[..., object]]  # the arguments of `apply_hook`
Described = TypeVar("Described", bound=type)


class StartupError(RuntimeError):
    """With the flag on, the server cannot run as promised."""


class Declaration(NamedTuple):
    protocol: type | None  # None where the paths need only exist
    paths: tuple[str, ...]  # of each class or module that it describes
    features: tuple[str, ...]  # that need it
    since: str = "0"  # the first release that has it
    before: str | None = None  # the first release for which we no longer use it

    def is_needed(self, features: Collection[str], release: str) -> bool:
        if self.before is not None and is_at_least(release, self.before):
            return False
        return is_at_least(release, self.since) and not set(self.features).isdisjoint(features)


DECLARATIONS: list[Declaration] = []


def describes(
    *paths: str, needed_by: tuple[str, ...], since: str = "0", before: str | None = None
) -> Callable[[Described], Described]:
    """Paths start below `sglang`. One that ends in a dot takes the Protocol's own name."""

    def declare(protocol: Described) -> Described:
        named = (path + protocol.__name__ if path.endswith(".") else path for path in paths)
        whole = tuple(f"sglang.{path}" for path in named)
        DECLARATIONS.append(Declaration(protocol, whole, needed_by, since, before))
        return protocol

    return declare


def requires(
    path: str,
    names: str,
    *,
    needed_by: tuple[str, ...],
    since: str = "0",
    before: str | None = None,
) -> None:
    """`names` lie below `path`, and are separated by spaces."""
    paths = tuple(f"sglang.{path}.{name}" for name in names.split())
    DECLARATIONS.append(Declaration(None, paths, needed_by, since, before))


def members(protocol: type | None) -> dict[str, Callable[..., object] | None]:
    """Its own attributes, as None, and methods."""
    if protocol is None:
        return {}
    own = {name: getattr(value, "__func__", value) for name, value in vars(protocol).items()}
    methods = {
        "__init__" if name == "constructor" else name: value
        for name, value in own.items()
        if inspect.isfunction(value) and value.__module__ == protocol.__module__
    }
    return {**dict.fromkeys(inspect.get_annotations(protocol)), **methods}


@cache
def load_declarations() -> None:
    """A Protocol is declared as its module is imported."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")


def require_api(features: Collection[str], release: str) -> None:
    load_declarations()
    for declared in DECLARATIONS:
        if declared.is_needed(features, release) and (change := next(_changes(declared), None)):
            raise moved(declared.features, release, change)


def moved(features: Collection[str], release: str, change: str) -> StartupError:
    if set(features) <= set(OPTIONAL_FEATURES):
        way_out = f"pass --dsv4-pools-disable {','.join(features)}"
    else:
        way_out = "start without --enable-dsv4-pools"
    return StartupError(
        f"dsv4-pools: in SGLang {release}, {change}. Use a tested release, or {way_out}."
    )


def apply_hook(declared: object, kind: str, hook: Callable[..., object]) -> None:
    """Hook what a Protocol, or one of its methods, describes. `kind` names a `HookType`.

    `HookRegistry.apply_hooks` only logs a failure, and passes over any target that
    another plugin has hooked already.
    """
    from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

    target = path_of(declared)
    try:
        source = HookSource("dsv4_pools", "sgl-dsv4-pools")
        HookRegistry._apply_target(target, [(HookType[kind], hook, source)])
    except Exception as error:
        raise StartupError(
            f"dsv4-pools: the hook on {target} did not apply ({error}). "
            "Use a tested SGLang release, or start without --enable-dsv4-pools."
        ) from error


def path_of(described: object) -> str:
    for protocol, (path, *_), *_ in DECLARATIONS:
        if described is protocol:
            return path
        for name, method in members(protocol).items():
            if method is described:
                return f"{path}.{name}"
    raise LookupError(f"compat/ does not describe {described}")


def _changes(declared: Declaration) -> Iterator[str]:
    for path in declared.paths:
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError) as error:
            yield f"{path} is gone ({error})"
            continue
        for name, method in members(declared.protocol).items():
            if not hasattr(found, name) and (method or name not in attribute_names(found)):
                yield f"{path}.{name} is gone"
            elif method and (change := _other_parameters(method, getattr(found, name))):
                yield f"{path}.{name} {change}"


@cache
def attribute_names(owner: object) -> set[str]:
    """An instance's attributes show only in its class's annotations and code."""
    names: set[str] = set()
    for base in getattr(owner, "__mro__", ()):
        names.update(inspect.get_annotations(base))
        for value in vars(base).values():
            if inspect.isfunction(value):
                names.update(inspect.unwrap(value).__code__.co_names)
    return names


def _other_parameters(ours: Callable[..., object], theirs: Callable[..., object]) -> str | None:
    parameters = inspect.signature(ours).parameters
    found = list(inspect.signature(theirs).parameters)
    known = [n for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    is_open_ended = len(known) < len(parameters)
    if known == (found[: len(known)] if is_open_ended else found):
        return None
    return f"takes ({' '.join(found)}), not ({' '.join(parameters)})"
