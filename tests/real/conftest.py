import shutil
from contextlib import ExitStack

import pytest
from support import SMALL
from support.real import stock_answers

from sgl_dsv4_pools.cli.workspace import has_gpu
from sgl_dsv4_pools.testing.real.checkpoint import write_checkpoint
from sgl_dsv4_pools.testing.real.setup import Real


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    if not has_gpu():
        pytest.skip("needs a CUDA device")
    weights = tmp_path_factory.mktemp("real") / "model"
    write_checkpoint(weights, SMALL)
    yield Real(weights)
    shutil.rmtree(weights)


@pytest.fixture(scope="session")
def stock(real_model, tmp_path_factory):
    """A future, so that a test's own servers start beside stock's."""
    with ExitStack() as cleanup:
        yield stock_answers(cleanup, tmp_path_factory.mktemp("stock"), real_model)
