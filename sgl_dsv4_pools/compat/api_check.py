"""Checking SGLang against our Protocols, and hooking it so that a failure is not swallowed.

A Protocol in this package lists what we use of one of SGLang's classes or modules. mypy holds
our code to it, and start-up holds SGLang to it. A method's parameters must be the same, or
begin the same where ours end in `*args` or `**kwargs`. `constructor` stands for `__init__`, which
Python 3.10 takes away from a Protocol.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from sgl_dsv4_pools.config.features import POOLS
from sgl_dsv4_pools.config.releases import is_at_least

Hook = tuple[object, str, Callable[..., object]]  # the arguments of `apply_hook`
Described = TypeVar("Described", bound=type)


class StartupError(RuntimeError):
    """With the flag on, the server cannot run as promised."""


class Declaration(NamedTuple):
    protocol: type
    paths: tuple[str, ...]  # of each class or module that it describes
    features: tuple[str, ...]  # that need it
    since: str = "0"  # the release


DECLARATIONS: list[Declaration] = []


def describes(
    *paths: str, needed_by: tuple[str, ...], since: str = "0"
) -> Callable[[Described], Described]:
    """Paths start below `sglang`. One that ends in a dot takes the Protocol's own name."""

    def declare(protocol: Described) -> Described:
        whole = (f"sglang.{path}{protocol.__name__ * path.endswith('.')}" for path in paths)
        DECLARATIONS.append(Declaration(protocol, tuple(whole), needed_by, since))
        return protocol

    return declare


def members(protocol: type) -> dict[str, Callable[..., object] | None]:
    """Its own attributes, as None, and methods."""
    own = {name: getattr(value, "__func__", value) for name, value in vars(protocol).items()}
    methods = {
        "__init__" if name == "constructor" else name: value
        for name, value in own.items()
        if inspect.isfunction(value) and value.__module__ == protocol.__module__
    }
    return {**dict.fromkeys(inspect.get_annotations(protocol)), **methods}


def load_declarations() -> None:
    """A Protocol is declared as its module is imported."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")


def require_api(features: Collection[str], release: str) -> None:
    for declared in DECLARATIONS:
        is_needed = set(declared.features) & set(features) and is_at_least(release, declared.since)
        if is_needed and (change := next(_changes(declared), None)):
            raise moved(declared.features, release, change)


def moved(features: Collection[str], release: str, change: str) -> StartupError:
    way_out = (
        "start without --enable-dsv4-pools"
        if POOLS in features
        else f"pass --dsv4-pools-disable {','.join(features)}"
    )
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
        attributes = set(_attribute_names(found))
        for name, method in members(declared.protocol).items():
            if not hasattr(found, name) and (method or name not in attributes):
                yield f"{path}.{name} is gone"
            elif method and (change := _other_parameters(method, getattr(found, name))):
                yield f"{path}.{name} {change}"


def _attribute_names(owner: object) -> Iterator[str]:
    """An instance's attributes show only in its class's annotations and code."""
    for base in getattr(owner, "__mro__", ()):
        yield from inspect.get_annotations(base)
        for value in vars(base).values():
            if inspect.isfunction(value):
                yield from inspect.unwrap(value).__code__.co_names


def _other_parameters(ours: Callable[..., object], theirs: Callable[..., object]) -> str | None:
    parameters, found = (
        inspect.signature(ours).parameters,
        list(inspect.signature(theirs).parameters),
    )
    known = [n for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if known == (found if len(known) == len(parameters) else found[: len(known)]):
        return None
    return f"takes ({' '.join(found)}), not ({' '.join(parameters)})"
