import shutil
from contextlib import ExitStack

import pytest
from support import SMALL
from support.real import stock_answers

from sgl_dsv4_pools.cli.workspace import has_gpu
from sgl_dsv4_pools.testing.real.checkpoint import write_checkpoint
from sgl_dsv4_pools.testing.real.setup import Real


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    """The real test model of a shape. Each is written once."""
    if not has_gpu():
        pytest.skip("needs a CUDA device")
    folder, models = tmp_path_factory.mktemp("real"), {}

    def model_of(shape):
        key = shape, shape.dspark_stages  # shapes that differ only in that are equal
        if key not in models:
            models[key] = Real(folder / f"model-{len(models)}")
            write_checkpoint(models[key].weights, shape)
        return models[key]

    yield model_of
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def real_model(seeded):
    return seeded(SMALL)


@pytest.fixture(scope="session")
def stock(real_model, tmp_path_factory):
    """A future, so that a test's own servers start beside stock's."""
    with ExitStack() as cleanup:
        yield stock_answers(cleanup, tmp_path_factory.mktemp("stock"), real_model)
