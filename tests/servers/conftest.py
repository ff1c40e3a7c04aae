import pytest
from support import SMALL
from support.connectors import DEVICE

from sgl_dsv4_pools.testing.pair import cold_answer, prompts
from sgl_dsv4_pools.testing.server import Server, wait_until_ready
from sgl_dsv4_pools.testing.weightless.setup import Weightless, write_model


@pytest.fixture(scope="session")
def cold(tmp_path_factory):
    """Each prompt with a cold stock server's answer, and that server's log."""
    folder = tmp_path_factory.mktemp("cold")
    write_model(folder / "model", SMALL)
    server = Server("single", folder, ["--disable-radix-cache"], Weightless(DEVICE))
    try:
        wait_until_ready(server)
        return [(prompt, cold_answer(server, prompt)) for prompt in prompts()], server.log
    finally:
        server.stop()


@pytest.fixture
def folder(tmp_path):
    write_model(tmp_path / "model", SMALL)
    return tmp_path
