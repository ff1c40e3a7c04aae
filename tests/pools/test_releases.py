import os
import subprocess
import sys

import pytest
from support import ROOT, release_folder


@pytest.mark.parametrize(
    "release", ["0.5.21", pytest.param("0.5.22", marks=pytest.mark.slow), "0.5.23"]
)
def test_the_pool_tests_pass_on(release):
    environment = os.environ | {"PYTHONPATH": str(release_folder(release))}
    command = [sys.executable, "-m", "pytest", "-q", "tests/pools/test_token_pool.py"]
    command += ["tests/compat/test_sglang_0_5.py"]  # importing a release takes most of the time
    run = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:]
