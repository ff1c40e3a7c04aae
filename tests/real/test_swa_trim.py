"""Stock SGLang's real class reads nothing of what the host tier leaves out of an SWA page."""

import random

import pytest
from support import DSPARK, MTP, SMALL, V41

from sgl_dsv4_pools.testing.pair import REQUEST_TIMEOUT_S, generate_body, random_tokens
from sgl_dsv4_pools.testing.real.reference import DRAFTED_TOKENS, Drafted
from sgl_dsv4_pools.testing.real.setup import (
    NO_DECODER_REPLAY,
    READ_BYTES,
    SPOIL_FILE_VARIABLE,
    UNREAD_BYTES,
)
from sgl_dsv4_pools.testing.server import Server, wait_until_ready

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]


@pytest.mark.parametrize(
    ("shape", "flags"),
    [(SMALL, ()), (SMALL, MTP), (V41, DSPARK), (V41, (*DSPARK, NO_DECODER_REPLAY))],
    ids=["plain", "mtp", "replay", "whole"],
)
def test_nans_in_the_trimmed_bytes_change_no_bit(cleanup, tmp_path, seeded, shape, flags):
    (spoil := tmp_path / "spoil").touch()
    words = [*flags, f"{SPOIL_FILE_VARIABLE}={spoil}"]
    wait_until_ready(server := cleanup.enter_context(Server("s", tmp_path, words, seeded(shape))))
    talk = random_tokens(3700, random.Random(0))
    # Hits that are followed by from two tokens to more than a chunk.
    prompts = [talk[:length] for length in (2050, 2052, 2053, 2180, 2310, 2400, 3700)]

    def answers(spoiled):
        server.request("POST", "/flush_cache?timeout=20")
        spoil.write_text(spoiled)
        bodies = (generate_body(prompt, True, DRAFTED_TOKENS) for prompt in prompts)
        replies = (server.generate(body, REQUEST_TIMEOUT_S) for body in bodies)
        return [Drafted.of(reply, reply) for reply in replies]

    right = answers("")
    assert all(each.answer.cached_tokens > 1000 for each in right[1:])
    assert answers(UNREAD_BYTES) == right
    assert answers(READ_BYTES) != right
