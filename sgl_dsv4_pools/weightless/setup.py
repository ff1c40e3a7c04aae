"""The files, flags and environment with which SGLang serves the weightless model."""

import json
import os
from pathlib import Path

from sgl_dsv4_pools.geometry.model import ModelShape

VOCAB_SIZE = 1024
FIRST_TOKEN = 3  # below it lie the special tokens
# Names a file that holds an entry's name: the model then flips one bit in those buffers.
FLIP_FILE_VARIABLE = "DSV4_WEIGHTLESS_FLIP_FILE"


def write_model(folder: Path, shape: ModelShape) -> None:
    """A model folder with `shape`'s cache and everything else as small as SGLang allows."""
    config = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v41" if shape.kv_source_layers else "deepseek_v4",
        "num_hidden_layers": len(shape.ratios),
        "num_nextn_predict_layers": shape.draft_layers,
        "compress_ratios": [*shape.ratios, *[0] * shape.draft_layers],
        "kv_source_layer_ids": shape.kv_source_layers,
        "head_dim": shape.head_dim,
        "qk_rope_head_dim": 64,
        "index_head_dim": shape.index_head_dim,
        "index_n_heads": 64,
        "index_topk": 512,
        "sliding_window": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "hidden_size": 256,
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 1 << 20,
        "torch_dtype": "bfloat16",
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def server_flags(model_folder: Path, device: str) -> list[str]:
    flags = {
        "model-path": model_folder,
        "load-format": "dummy",
        "device": device,
        "host": "127.0.0.1",
        "max-total-tokens": 16384,
        "swa-full-tokens-ratio": 0.5,
        "max-running-requests": 4,
        "context-length": 8192,
        "chunked-prefill-size": 1024,
        "grammar-backend": "none",
    }
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    if device == "cuda":  # several servers share the card, and the model is plain Python
        words += ["--mem-fraction-static", "0.5", "--sampling-backend", "pytorch"]
        words += ["--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"]
        words += ["--disable-flashinfer-autotune"]
    return [*words, "--skip-tokenizer-init"]


def environment(device: str, backend: str | None = None) -> dict[str, str]:
    """This process's environment, set up for loopback-only servers on `device`."""
    here = Path(__file__).resolve().parent
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Each server decides these for itself. Without bytecode, SGLang recompiles at each start.
        if "DSV4_POOLS" not in name and name != "PYTHONDONTWRITEBYTECODE"
    }
    paths = [str(here / "site"), *filter(None, inherited.get("PYTHONPATH", "").split(os.pathsep))]
    settings = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        "PYTHONUNBUFFERED": "1",
        "SGLANG_EXTERNAL_MODEL_PACKAGE": f"{__package__}.models",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "UCX_NET_DEVICES": "lo",
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
        "NO_PROXY": "*",
        "no_proxy": "*",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    if device == "cpu":
        settings |= {
            "SGLANG_USE_CPU_ENGINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "TRITON_INTERPRET": "1",
            "MC_FORCE_TCP": "1",
        }
    elif backend == "mooncake":  # CUDA IPC between processes on one machine
        settings |= {
            "MC_INTRANODE_NVLINK": "1",
            "SGLANG_MOONCAKE_CUSTOM_MEM_POOL": "INTRA_NODE_NVLINK",
        }
    return inherited | settings
