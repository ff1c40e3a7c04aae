"""What every command that starts SGLang does first."""

import importlib.metadata
import importlib.util
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sgl_dsv4_pools.cli.output import progress
from sgl_dsv4_pools.config.releases import FULL_RELEASE, gets_every_feature
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.model import ModelShape, load_model
from sgl_dsv4_pools.testing.network import enter_loopback_namespace
from sgl_dsv4_pools.testing.process import RunFailed

MODEL_HELP = "a config.json, its folder, flash (default), pro or v41-flash"


def load_paged_model(model: str, layers: int | None = None) -> ModelShape:
    shape = load_model(model) if layers is None else load_model(model).first_layers(layers)
    if not any(shape.ratios):
        raise ConfigError(
            f"the first {len(shape.ratios)} layers hold no compressed KV, so no page would "
            "move. Raise --layers."
        )
    return shape


@contextmanager
def workspace(
    backends: Iterable[str],
    device: str,
    needs_full_release: bool = False,
    rdma_device: str | None = None,
) -> Iterator[Path]:
    """A folder for logs, kept if the run fails, in a network that has only loopback."""
    if sys.platform != "linux":
        raise ConfigError("SGLang's servers need Linux")
    for module in ("torch", "sglang", *backends):
        if importlib.util.find_spec(module) is None:
            raise ConfigError(
                f"{module} is not installed. Run this beside SGLang, or use scripts/demo.sh."
            )
    if needs_full_release and not gets_every_feature(
        release := importlib.metadata.version("sglang")
    ):
        raise ConfigError(f"this needs SGLang {FULL_RELEASE}, and {release} is installed")
    if device == "cuda" and not has_gpu():
        raise ConfigError("this needs an NVIDIA GPU, and none is visible")
    cards = sorted(card.name for card in Path("/sys/class/infiniband").glob("*"))
    if rdma_device is not None and rdma_device not in cards:
        raise ConfigError(
            f"there is no RDMA device {rdma_device[:40]!r} here. "
            + (f"Name one of {', '.join(cards)}." if cards else "There is none; drop the option.")
        )
    if reason := "RDMA needs the card's own" if rdma_device else enter_loopback_namespace():
        progress(
            f"warning: no private network namespace here ({reason}). Some of SGLang's and "
            "Mooncake's ports will listen on every address until this command ends."
        )
    folder = Path(tempfile.mkdtemp(prefix="dsv4-pools-"))
    failed = False
    try:
        yield folder
    except RunFailed as error:
        failed = True
        raise RunFailed(f"{error}\nThe logs are in {folder}") from None
    finally:
        if not failed:
            shutil.rmtree(folder, ignore_errors=True)


def has_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()
