import json
import random

import pytest


@pytest.fixture
def trace(tmp_path):
    """Twelve conversations that grow to 4,000 tokens in five turns."""
    rng, folder = random.Random(0), tmp_path / "trace"
    folder.mkdir()
    for number in range(12):
        lengths = sorted(rng.sample(range(600, 4000), 5))
        requests = [
            {"t": turn + rng.random(), "in": n, "out": 4, "hash_ids": list(range(n // 64))}
            for turn, n in enumerate(lengths)
        ]
        (folder / f"{number:02}.json").write_text(json.dumps({"requests": requests}))
    return folder
