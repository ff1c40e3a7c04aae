"""The keys of pages. They are SGLang's page hashes, as in its KV events and storage.

Each hash covers its page's tokens and the hash before it. The first covers the cache salt and the
LoRA adapter. SGLang's own function for this compiles C++, which a server may be unable to do.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
from sglang.srt.mem_cache.utils import storage_namespace_seed

from sgl_dsv4_pools.compat.node import RadixKey
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS

Keys = npt.NDArray[np.int64]  # [n, 2]: the first 128 bits of each hash
_KEY_DIGITS = 32


def page_hashes(key: RadixKey, prior_hash: str | None) -> list[str]:
    """Of whole pages. `prior_hash` is of the page before them, or None at a prompt's start."""
    prior_hash = prior_hash or storage_namespace_seed(key.extra_key, key.cache_salt)
    return chained_hashes(key, prior_hash and bytes.fromhex(prior_hash), LOGICAL_PAGE_TOKENS)


def chained_hashes(key: RadixKey, prior: bytes | str | None, page_size: int) -> list[str]:
    """In the shape of SGLang's `get_native_hash`. Only a key with media gets other hashes."""
    tokens = np.asarray(key.raw_token_ids()).astype(np.uint32)
    units = np.stack((tokens[:-1], tokens[1:]), 1) if key.is_bigram else tokens
    digest, hashes = prior if isinstance(prior, bytes) else b"", []
    if media := key.media_identity.boundaries:  # so that no prompt of text has these hashes
        digest += repr(media).encode()
    for start in range(0, len(units), page_size):
        digest = hashlib.sha256(digest + units[start : start + page_size].tobytes()).digest()
        hashes.append(digest.hex())
    return hashes


def keys_of(hashes: Sequence[str]) -> Keys:
    digits = "".join([each[:_KEY_DIGITS] for each in hashes])
    return np.frombuffer(bytes.fromhex(digits), np.int64).reshape(-1, 2)


def swa_keys(keys: Keys, width: int) -> Keys:
    """One for each of the `width` blocks of each page's SWA page."""
    parts = keys.repeat(width, 0)
    parts[:, 0] ^= np.tile(np.arange(1, width + 1), len(keys))
    return parts
