"""Ranks over a storage backend."""

from support.connectors import WITH_TESTS
from support.host import conversations

PROMPTS = conversations(3, 1, 1700, 0)
WAITING = ("--hicache-ratio", "4", "--hicache-storage-prefetch-policy", "wait_complete")


def on_files(folder, backend="file"):
    variables = WITH_TESTS | {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "store")}
    return ("--hicache-storage-backend", backend, *WAITING), variables
