"""A fingerprint of a checkpoint's files, which covers the weights that ranks hold only in part.

It does not depend on the folder's name, on how tensors are split over files, or on the GPU.
"""

import hashlib
import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)

# Training changes a tensor throughout, and reading all of V4-Pro again would take minutes.
SAMPLE_BYTES = 4096
_READ_THREADS = 16
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class Fingerprint(NamedTuple):
    digest: str
    num_tensors: int


def fingerprint(
    model_path: str, revision: str | None = None, download_dir: str | None = None
) -> Fingerprint | None:
    """Of every tensor's name, type, shape and middle bytes. None without local safetensors."""
    try:
        files = _files(_folder(model_path, revision, download_dir))
        with ThreadPoolExecutor(_READ_THREADS) as threads:
            digests = [digest for some in threads.map(_tensor_digests, files) for digest in some]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        logger.info("dsv4-pools storage: the checkpoint's files cannot be read (%s)", error)
        return None
    if not digests:
        return None
    return Fingerprint(hashlib.sha256(b"".join(sorted(digests))).hexdigest(), len(digests))


def _folder(model_path: str, revision: str | None, download_dir: str | None) -> Path:
    if os.path.isdir(model_path):
        return Path(model_path)
    from huggingface_hub import try_to_load_from_cache

    # The loader may have fetched the weights into another cache than the config.
    for name in ("model.safetensors.index.json", "model.safetensors"):
        if isinstance(
            found := try_to_load_from_cache(model_path, name, download_dir, revision), str
        ):
            return Path(found).parent
    raise FileNotFoundError(f"{model_path} is not in Hugging Face's cache")


def _files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return list(folder.glob("*.safetensors"))
    return [folder / name for name in set(json.loads(index.read_text())["weight_map"].values())]


def _tensor_digests(path: Path) -> list[bytes]:
    digests = []
    with path.open("rb", buffering=0) as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # no reading ahead
        for name, tensor in header.items():
            if name == "__metadata__":
                continue
            start, stop = tensor["data_offsets"]
            size = min(stop - start, SAMPLE_BYTES)
            middle = _LENGTH_BYTES + header_bytes + (start + stop - size) // 2
            facts = f"{name} {tensor['dtype']} {tensor['shape']}".encode()
            digests.append(hashlib.sha256(facts + os.pread(file.fileno(), size, middle)).digest())
    return digests
