"""Each option that changes what a byte means, set on one server only."""

import signal
from typing import NamedTuple

from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.testing.process import RunFailed
from support import MTP, V41
from support.connectors import on_all

SHAPE = ModelShape((0, 4, 128, 4))
V41_LAYOUT = {"SGLANG_DSV4_KV_LAYOUT": "v41"}


class Option(NamedTuple):
    changes: dict
    words: tuple  # the field, both values and the cure
    both: dict = {"shape": SHAPE}  # noqa: RUF012


OPTIONS = {
    "layers": Option(
        {"shape": SHAPE.first_layers(3)}, ("number of layers", "3", "4", "--model-path")
    ),
    "ratios": Option(
        {"shape": ModelShape((4, 0, 128, 4))}, ("4,0,128,4", "0,4,128,4", "--model-path")
    ),
    "source-layers": Option(
        {"shape": ModelShape(V41.ratios, (1, 4, 5))},
        ("1,4,5", "1,3,5", "--model-path"),
        {"shape": V41},
    ),
    "indexer-format": Option(
        {"flags": ("--enable-deepseek-v4-fp4-indexer",)},
        ("indexer format", "fp4", "fp8", "--enable-deepseek-v4-fp4-indexer"),
    ),
    "kv-layout": Option(
        {"variables": V41_LAYOUT}, ("KV layout", "v41", "v4 ", "SGLANG_DSV4_KV_LAYOUT")
    ),
    "trtllm": Option(
        {"flags": ("--dsv4-attn-backend", "trtllm")}, ("uniform_fp8", "v4 ", "--dsv4-attn-backend")
    ),
    "compressed-layout": Option(
        {"variables": V41_LAYOUT | {"SGLANG_DSV4_COMPRESSED_KV_LAYOUT": "fp4"}},
        ("c4:v41_fp4", "c4:v41 ", "SGLANG_DSV4_COMPRESSED_KV_LAYOUT"),
        {"shape": SHAPE, "variables": V41_LAYOUT},
    ),
    "state-dtype": Option(
        {"variables": {"SGLANG_DSV4_COMPRESS_STATE_DTYPE": "bf16"}},
        ("state dtype", "bfloat16", "float32", "SGLANG_DSV4_COMPRESS_STATE_DTYPE"),
    ),
    "online-c128": Option(
        {"variables": {"SGLANG_OPT_USE_ONLINE_COMPRESS": "1"}},
        ("online", "on on", "off on", "SGLANG_OPT_USE_ONLINE_COMPRESS"),
    ),
    "window-pages": Option(
        {"variables": {"TEST_SM120": "1", "SGLANG_OPT_SM120_DIRECT_SWA_KV": "1"}},
        ("window", "64", "256", "SGLANG_OPT_SM120_DIRECT_SWA_KV"),
    ),
    "speculation": Option({"flags": MTP}, ("EAGLE", "none", "--speculative-algorithm")),
}


def start_cell(cluster, option, side, prefill_plugin=True, decode_plugin=True):
    def settings(role):
        return option.both | (option.changes if role == side else {})

    return (
        cluster.prefill(plugin=prefill_plugin, **settings("prefill")),
        cluster.decode(plugin=decode_plugin, **settings("decode")),
    )


def outcome(cluster, prefill, decode, patience_s=8):
    """What becomes of one request, in a word or two."""
    request = cluster.request(8, 4, 2, last_page_tokens=255)
    on_all([prefill, decode], "set_patience", patience_s)
    try:
        prefill.begin("open", request)
        decode.call("open", request)
        prefill.result()
        prefill.call("send", request)
        _, error = decode.call("wait", request.room)
    except RunFailed as failure:
        prefill.send_signal(signal.SIGKILL)
        return "hangs" if "TimeoutError" in str(failure) else "decode crashes"
    if error:
        return "refused"
    return "Success, bytes right" if decode.call("verify", [request]) else "Success, wrong bytes"


if __name__ == "__main__":  # prints what stock SGLang does, for docs/pairing.md
    import tempfile
    from pathlib import Path

    from sgl_dsv4_pools.testing.network import enter_loopback_namespace
    from support.connectors import Cluster

    enter_loopback_namespace()
    for name, option in OPTIONS.items():
        row = []
        for backend in ("nixl", "mooncake"):
            for side in ("prefill", "decode"):
                with tempfile.TemporaryDirectory() as folder:
                    cluster = Cluster(backend, Path(folder))
                    try:
                        peers = start_cell(cluster, option, side, False, False)
                        row.append(outcome(cluster, *peers, patience_s=3))
                    finally:
                        cluster.stop()
        print("|", name, "|", " | ".join(row), "|", flush=True)
