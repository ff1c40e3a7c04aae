"""The docs' examples, as written."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from support import ROOT
from support.commands import run


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_readme_shows_real_output():
    examples = blocks("README.md", "console")
    assert len(examples) == 2
    for example in examples:
        command, _, output = example.replace("\\\n", "").partition("\n")
        assert run(*shlex.split(command)[2:]).out == output


def test_the_sharding_example_runs_from_an_installed_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "sgl_dsv4_pools", source / "sgl_dsv4_pools")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    (example,) = blocks("docs/sharding-library.md", "python")
    where = "import sgl_dsv4_pools; print(sgl_dsv4_pools.__file__)"
    (tmp_path / "example.py").write_text(f"{example}\n{where}")
    variables = os.environ | {"PYTHONPATH": str(site), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("got its 16 records") == 2
    assert str(site) in done.stdout
