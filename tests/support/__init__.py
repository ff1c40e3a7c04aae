"""What several test files share."""

import sys
from pathlib import Path

import pytest

from sgl_dsv4_pools.geometry.model import PRESETS, ModelShape
from sgl_dsv4_pools.testing.model import DSPARK as DSPARK
from sgl_dsv4_pools.testing.model import MTP as MTP

ROOT = Path(__file__).parents[2]
SMALL = PRESETS["flash"].first_layers(6)
ENCODER_REPLAY = ("--enable-encoder-swa-bounded-replay", "--chunked-prefill-size", "1024")
V41 = ModelShape((0, 2, 2, 2, 2, 1, 1), kv_source_layers=(1, 3, 5))


def release_folder(release):
    """Put first on PYTHONPATH, it selects that SGLang release."""
    folder = Path(sys.prefix) / "releases" / release
    if not folder.is_dir():
        pytest.skip(f"SGLang {release} is not installed; scripts/test.sh installs it")
    return folder
