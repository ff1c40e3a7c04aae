from sgl_dsv4_pools.protocol.canary import syndromes
from sgl_dsv4_pools.verify.checksum import differing_entry

TARGET = {"c2/1": 11, "window/0": 22}
DRAFT = {"draft_window/0": 33, "draft_window/1": 44}


def row_of(target, draft):
    return [0, 1, *syndromes(list(target.values())), *syndromes(list(draft.values()))]


def test_a_draft_stage_is_named():
    row = row_of(TARGET, DRAFT)
    assert differing_entry(TARGET | DRAFT, row) is None
    assert differing_entry(TARGET | DRAFT | {"draft_window/1": 45}, row) == "draft_window/1"


def test_a_prefill_that_does_not_digest_its_draft_is_checked_on_the_rest():
    row = row_of(TARGET, {})
    assert differing_entry(TARGET | DRAFT, row) is None
    assert differing_entry(TARGET | DRAFT | {"c2/1": 12}, row) == "c2/1"
