"""The docs' examples run as written, and what the docs name exists."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import ROOT
from support.commands import run
from support.surface import RELEASED

from sgl_dsv4_pools.config.features import FEATURES
from sgl_dsv4_pools.config.flags import OPTIONS

PACKAGE = ROOT / "sgl_dsv4_pools"
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
)
# A folder, or a file of ours. Paths of the operator's own have neither form.
SOURCE_PATH = re.compile(r"(?<![\w./-])(?:[a-z_]+/)+(?:[\w-]+\.(?:py|cpp|sh|json)\b|(?=`))")
LINK = re.compile(r"\]\(([^)#]*)#?([^)]*)\)")


def text_of(page):
    return (ROOT / page).read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.S)


def anchors_of(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_commands_print_what_the_docs_show():
    examples = [example for page in PAGES for example in blocks(page, "console")]
    assert len(examples) >= 2
    for example in examples:
        command, _, output = example.replace("\\\n", "").partition("\n")
        assert run(*shlex.split(command)[2:]).out == output


@pytest.mark.parametrize("page", PAGES)
def test_source_paths_exist(page):
    paths = SOURCE_PATH.findall(text_of(page))
    assert [p for p in paths if not (PACKAGE / p).exists() and not (ROOT / p).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in LINK.findall(text_of(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path), f"{target}#{anchor}"


def test_the_architecture_lists_the_packages_in_the_enforced_order():
    contract = re.search(r"^layers = \[(.*?)\]", text_of("pyproject.toml"), re.S | re.M)[1]
    enforced = [layer.split(" | ") for layer in re.findall(r'"(.*)"', contract)]
    first_cells = re.findall(r"^\| (`\w+/`[^|]*) \|", text_of("docs/architecture.md"), re.M)
    assert [re.findall(r"`(\w+)/`", cell) for cell in first_cells] == enforced


def test_every_flag_feature_and_released_metric_is_listed():
    listed = set(re.findall(r"`([\w-]+)", text_of("docs/configuration.md")))
    flags = {name for option in OPTIONS.values() for name in (option.flag, option.variable)}
    metrics = {name.removesuffix("_bucket") for name in RELEASED["metrics"]}
    assert flags | set(FEATURES) | metrics <= listed


def test_the_geometry_example_runs():
    (example,) = blocks("docs/geometry.md", "python")
    exec(example, {})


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
