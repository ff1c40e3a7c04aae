import pytest
import yaml

from sgl_dsv4_pools.launchfiles.command import Command, Reading, Software, Word
from sgl_dsv4_pools.launchfiles.files import read_files
from sgl_dsv4_pools.launchfiles.runtime import runtime_of

SERVE = "python3 -m sglang.launch_server --model-path flash"
OLD = "lmsysorg/sglang:v0.5.21"


def runtime_in(tmp_path, name, content, asked=None):
    (path := tmp_path / name).write_text(content if name.endswith(".sh") else yaml.dump(content))
    (command,), unread = read_files([path], Reading(asked))
    assert not unread
    return runtime_of(command, asked)


@pytest.mark.parametrize(
    ("image", "release", "dynamo", "is_assumed"),
    [
        (OLD, "0.5.21", None, False),
        ("mirror:5000/lmsysorg/sglang:v0.5.23-cu130@sha256:5027", "0.5.23", None, False),
        ("/images/lmsysorg+sglang+v0.5.22.sqsh", "0.5.22", None, False),
        ("/images/lmsysorg_sglang_v0.5.22-cu130.sqsh", "0.5.22", None, False),
        ("lmsysorg/sglang:v0.5.14", "0.5.21", None, True),
        ("lmsysorg/sglang:v1.2.0", "1.0.1", None, True),
        ("nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.6.1", "0.5.21", "1.6.1", False),
        ("nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.7.0rc1-cuda13", "0.5.22", "1.7.0", False),
        ("nvcr.io/nvidia/ai-dynamo/sglang-runtime:1.0.1", "0.5.21", "1.0.1", True),
        ("dynamo-sglang-dsv4-pools:1.6.1", "0.5.21", "1.6.1", False),
        ("dynamo-sglang-dsv4-pools:1.6.1-sglang1.0.1", "1.0.1", "1.6.1", False),
        ("serving:sglang-0.5.23-dynamo-1.7.0", "0.5.23", "1.7.0", False),
        ("our-sglang:0.5.23", "0.5.23", None, False),
        ("our-sglang:0.2.0", "1.0.1", None, True),
        ("lmsysorg/sglang:nightly-dev-20260527-14f81a67", "1.0.1", None, True),
        ("serving:0.5.21", "1.0.1", None, True),
    ],
)
def test_what_an_image_says(image, release, dynamo, is_assumed):
    runtime = runtime_of(Command((), "", "dynamo", Software(Word(image, "f:3"))))
    assert (runtime.release, runtime.dynamo, runtime.is_assumed) == (release, dynamo, is_assumed)


CONTAINER = {"image": OLD, "command": SERVE.split()}
RECIPE = {"roles": {"agg": {"args": {"tp": 4}}}}


@pytest.mark.parametrize(
    ("name", "content", "source"),
    [
        (
            "p.yaml",
            {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [CONTAINER]}},
            "image",
        ),
        ("compose.yaml", {"services": {"engine": CONTAINER}}, "image"),
        ("r.yaml", RECIPE | {"model": {"container": OLD}, "dynamo": {"version": "1.7.0"}}, "image"),
        ("r.yaml", RECIPE | {"dynamo": {"wheel": "1.6.1.dev1"}}, "dynamo"),
        ("s.sh", f"docker run --rm -v /src/sglang:/sglang {OLD} {SERVE}", "image"),
        ("s.sh", f"docker run {OLD} bash -c '{SERVE}'", "image"),
        ("s.sh", f"docker run {OLD} --model-path flash", "image"),
        ("s.sh", f"srun --container-image={OLD} {SERVE}", "image"),
        ("s.sh", f"pip install sglang==0.5.23\ndocker run {OLD} {SERVE}", "image"),
        ("s.sh", f"uv pip install 'sglang[all]==0.5.21'\n{SERVE}", "pip"),
        ("s.sh", "pip install 'ai-dynamo[sglang]==1.6.1'\npython -m dynamo.sglang", "dynamo"),
    ],
)
def test_each_format_gives_its_release_and_the_option_wins(tmp_path, name, content, source):
    runtime = runtime_in(tmp_path, name, content)
    assert (runtime.release, runtime.source, runtime.is_assumed) == ("0.5.21", source, False)
    assert runtime.place.startswith(f"{tmp_path / name}:")
    assert runtime_in(tmp_path, name, content, "0.5.23")[1:3] == ("0.5.23", "option")
