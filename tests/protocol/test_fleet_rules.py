import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgl_dsv4_pools.compat.failures import sglang_cause
from sgl_dsv4_pools.protocol.canary import Canary, locate, syndromes
from sgl_dsv4_pools.protocol.causes import Cause, stated_cause
from sgl_dsv4_pools.protocol.readiness import Peers, why_not_ready

NAMES = [f"c4/{layer}" for layer in range(150)]
digests = st.lists(st.integers(0, 2**64 - 1), min_size=2, max_size=len(NAMES))


@given(digests, st.data(), st.integers(0, 63))
def test_syndromes_name_the_one_entry_that_differs(sent, data, bit):
    at, names = data.draw(st.integers(0, len(sent) - 1)), NAMES[: len(sent)]
    arrived = [digest ^ (number == at) << bit for number, digest in enumerate(sent)]
    assert locate(syndromes(sent), syndromes(sent), names) is None
    assert locate(syndromes(arrived), syndromes(sent), names) == names[at]
    arrived[at - 1] += 12345
    assert locate(syndromes(arrived), syndromes(sent), names) == "several entries"


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("Lost connection with prefill instance", "peer_down"),
        ("follow_bootstrap_room mismatch: they disagree on the weights", "other"),
        ("Request 7 timed out after 300.0s in KVPoll.WaitingForInput", "timeout"),
        ("Aborted by AbortReq.", "aborted"),
        ("Failed to send kv chunk of 7 to 10.0.0.1:4000", "transport"),
        ("?", "other"),
    ],
)
def test_sglangs_own_reasons_are_sorted_by_their_words(reason, cause):
    assert (stated_cause(reason), sglang_cause(reason).value) == (None, cause)


@given(st.sampled_from(Cause), st.sampled_from(Cause), st.text())
def test_the_text_of_a_reason_cannot_change_its_cause(cause, quoted, text):
    assert stated_cause(cause.reason(quoted.reason(text))) is cause
    assert stated_cause(f"Transfer worker failed: {cause.reason(text)}") is cause


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([Peers()], None),
        ([Peers(0, ["dtype"])], "dtype"),
        ([Peers(1, ["dtype"])], None),
        ([Peers(), Peers(0, ["dtype"])], "dtype"),
        ([Peers(1), Peers(0, ["dtype"])], None),
        ([Peers(0, ["dtype"], is_trusted=True)], None),
    ],
)
def test_a_server_is_unready_only_if_no_rank_matches_a_peer(ranks, expected):
    states = [{"not_ready": rank.why_not_ready(), "peers": rank._asdict()} for rank in ranks]
    assert why_not_ready(states) == expected


@given(st.lists(st.integers(0, 1023), min_size=16, max_size=40))
def test_a_canary_is_known_by_its_prompt(prompt):
    canary = Canary.new("gathered")
    assert Canary.of(prompt) is None
    assert Canary.of(canary.marked(prompt)) == canary
    assert len(canary.marked(prompt)) == len(prompt)
