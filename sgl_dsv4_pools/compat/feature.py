"""What a feature is to the scheduler that starts with it."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sgl_dsv4_pools.compat.api_check import Hook, StartupError
from sgl_dsv4_pools.config.availability import ServerKind
from sgl_dsv4_pools.config.features import FEATURES, GATHER
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.protocol.weights import WeightDigests


@dataclass
class Context:
    """What the features of one scheduler share."""

    settings: Settings
    server: ServerKind
    scheduler: Any  # each feature declares what it uses of it in a Protocol
    off: dict[str, str]  # the features that this rank goes without, each with its reason
    metric_labels: Mapping[str, str]
    weights: WeightDigests = field(default_factory=dict)
    # Between the host tier, the storage check, and the neighbours and host folder on top of both.
    cache_class: type | None = None
    tier_files: Any = None
    host_copy: Any = None
    sole_author: Callable[[], str | None] = lambda: None
    # Sharding replaces these three.
    pool_class: type | None = None
    least_of_ranks: Callable[[int], int] = int
    adapt_manager: Callable[[type], type] = lambda manager: manager

    @property
    def active(self) -> list[str]:
        return [name for name in FEATURES if name not in self.off]

    @property
    def staging_bytes(self) -> int:
        return 0 if GATHER in self.off else self.settings.staging_bytes

    def turn_off(self, feature: str, reason: str) -> None:
        self.off.setdefault(feature, reason)


class Feature:
    """Every feature of a scheduler is made before any is asked for its hooks."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def hooks(self) -> Iterable[Hook]:
        """Applied before the scheduler is built."""
        return ()

    def start(self) -> None:
        """Once it is built: see that the hooks took. It may turn itself off, or raise."""


def bypassed(what: str, found: type) -> StartupError:
    name = f"{found.__module__}.{found.__qualname__}"
    return StartupError(
        f"dsv4-pools: our hook did not apply: SGLang built its {what} as {name}. "
        "Remove the plugin that replaces it, or start without --enable-dsv4-pools."
    )


def stop_server() -> None:
    """As SGLang's watchdog does. Every launcher, `Engine` too, shuts down on this signal."""
    os.kill(os.getppid(), signal.SIGQUIT)
