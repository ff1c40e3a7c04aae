"""What a test model is to a server: the flags and variables under which SGLang serves its model."""

import os
from pathlib import Path
from typing import Any, Protocol

from sgl_dsv4_pools.geometry.model import ModelShape

VOCAB_SIZE = 1024
FIRST_TOKEN = 3  # below it lie the special tokens
SMALL_SERVER = (
    *("--host", "127.0.0.1", "--skip-tokenizer-init", "--grammar-backend", "none"),
    *("--max-running-requests", "4", "--context-length", "8192"),
    *("--chunked-prefill-size", "1024", "--swa-full-tokens-ratio", "0.5"),
)
MTP = (
    *("--speculative-algorithm", "EAGLE", "--speculative-num-steps", "3"),
    *("--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "4"),
)
DSPARK = ("--speculative-algorithm", "DSPARK")
WITHOUT_FLASHINFER = (
    *("--sampling-backend", "pytorch", "--disable-flashinfer-autotune"),
    "--disable-prefill-cuda-graph",
)


class ServedModel(Protocol):
    def flags(self, folder: Path) -> list[str]:
        """`folder` is the run's own, which holds its logs."""

    def variables(self, backend: str | None) -> dict[str, str]: ...


def cache_config(shape: ModelShape) -> dict[str, Any]:
    """The part of a `config.json` that gives a model `shape`'s cache."""
    return {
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
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 1 << 20,
        "torch_dtype": "bfloat16",
    }


def loopback_environment(site: Path, device: str, backend: str | None) -> dict[str, str]:
    """This process's environment, for a child that runs `site`'s sitecustomize at start-up."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        # Each server decides these for itself. Without bytecode, SGLang recompiles at each start.
        if "DSV4_POOLS" not in name and name != "PYTHONDONTWRITEBYTECODE"
    }
    paths = [str(site), *filter(None, inherited.get("PYTHONPATH", "").split(os.pathsep))]
    settings = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
        "PYTHONUNBUFFERED": "1",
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
