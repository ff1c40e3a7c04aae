import ast
import contextlib
import inspect
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sglang.srt.mem_cache import deepseek_v4_compress_state, deepseek_v4_memory_pool
from support import SMALL, V41

from sgl_dsv4_pools import CacheOptions, Layout
from sgl_dsv4_pools.geometry.model import MAX_LAYERS, ModelShape
from sgl_dsv4_pools.protocol import messages
from sgl_dsv4_pools.protocol.checks import out_of_bounds
from sgl_dsv4_pools.protocol.description import Description, HandshakeError, mismatch
from sgl_dsv4_pools.protocol.messages import Bounds, Hello, Refusal
from sgl_dsv4_pools.protocol.offers import IPC, Allocation, Offer
from sgl_dsv4_pools.protocol.ranks import Topology

PLAIN = Description.of(Layout(SMALL), backend="nixl")
HELLO = Hello(("::1", 4000), PLAIN, Bounds(33, (9, 10), 8))
# Every setting that SGLang's pools read, with the field that states its effect.
STATED_BY = {
    "SGLANG_DSV4_COMPRESSED_KV_LAYOUT": "compressed_kv_layout",
    "SGLANG_DSV4_KV_LAYOUT": "kv_layout",
    "SGLANG_OPT_SM120_DIRECT_SWA_KV": "window_page_size",
    "SGLANG_OPT_USE_ONLINE_COMPRESS": "online_c128",
    "SGLANG_EXPERIMENTAL_ONLINE_C128_MTP": "speculation",  # only permits the two together
    "SGLANG_HIP_DSV41_INDEX_K_PAGE8": None,  # ROCm keeps SGLang's own path
    "dsv4_attn_backend": "kv_layout",
    "enable_deepseek_v4_fp4_indexer": "indexer_format",
    "enable_encoder_swa_bounded_replay": "window_by_request",
    "is_sm120": "window_page_size",
    "speculative_algorithm": "speculation",
    "speculative_num_draft_tokens": "ring_rows",
}
options = st.builds(
    CacheOptions,
    indexer_format=st.sampled_from(["fp8", "fp4"]),
    kv_layout=st.sampled_from(["v41", "v41_new"]),
    compressed_kv_layout=st.sampled_from(["auto", "fp4"]),
    state_dtype=st.sampled_from(["float32", "bfloat16"]),
    online_c128=st.booleans(),
    draft_tokens=st.sampled_from([0, 2, 4, 7]),
    window_page_size=st.sampled_from([256, 64]),
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


def test_every_setting_that_the_pools_read_is_in_the_description():
    modules = (deepseek_v4_memory_pool, deepseek_v4_compress_state)
    source = ast.unparse(ast.parse("\n".join(map(inspect.getsource, modules))))
    read = re.findall(r"\b(?:envs|spec|get_exec\(\)\.\w+|get_(?!exec)[a-z]+\(\))\.(\w+)", source)
    assert set(read) == set(STATED_BY)
    assert set(STATED_BY.values()) - {None} <= set(PLAIN.fields)


@given(st.sampled_from([SMALL, V41]), options, st.data())
def test_an_option_that_changes_an_entry_is_refused(shape, first, data):
    name = data.draw(st.sampled_from(sorted(vars(first))))
    second = CacheOptions(**vars(first) | {name: getattr(data.draw(options), name)})
    layouts = Layout(shape, first), Layout(shape, second)
    descriptions = [
        Description.of(layout, backend="nixl", speculation="EAGLE") for layout in layouts
    ]
    sizes = [[e.page_bytes for e in (*it.kv_entries, *it.state_entries)] for it in layouts]
    if any(a != b for a, b in zip(*sizes, strict=False)):
        assert mismatch(*descriptions)
    elif first == second:
        assert mismatch(*descriptions) is None


def test_every_stage_of_a_pipeline_gives_one_description():
    assert Description.of(Layout(SMALL, CacheOptions(layers=range(2))), backend="nixl") == PLAIN


@pytest.mark.parametrize(("algorithm", "pairs"), [("EAGLE", True), ("DSPARK", False)])
def test_which_drafts_may_run_on_decode_alone(algorithm, pairs):
    layout = Layout(SMALL, CacheOptions(draft_tokens=4))
    drafting = Description.of(layout, backend="nixl", speculation=algorithm)
    assert (mismatch(PLAIN, drafting) is None) == pairs
    assert mismatch(drafting, PLAIN)


def test_version_1_as_released_still_reads_and_pairs():
    released = (
        b'{"version": 1, "fields": {"backend": "nixl", "num_layers": 6,'
        b' "ratios": "0,0,4,128,4,128",'
        b' "kv_source_layers": "none", "index_head_dim": 128, "sliding_window": 128,'
        b' "page_size": 256, "kv_layout": "v4", "compressed_kv_layout": "c4:v4 c128:v4",'
        b' "window_page_size": 256, "speculation": "none", "ring_rows": "c4:8 c128:128",'
        b' "window_by_request": false, "cp_shards": false, "indexer_format": "fp8",'
        b' "state_dtype": "float32", "online_c128": false, "a_later_field": [1]}}'
    )
    assert mismatch(Description.decode(released), PLAIN) is None
    with pytest.raises(HandshakeError, match="version 2 and ours is 1"):
        Description.decode(released.replace(b'"version": 1', b'"version": 2'))


def test_messages_survive_the_wire_even_for_the_largest_model():
    largest = Description.of(Layout(ModelShape((128,) * MAX_LAYERS)), backend="mooncake")
    for hello in (HELLO, HELLO._replace(description=largest)):
        assert messages.decode(messages.encode_hello(hello)) == hello
    refusal = Refusal(("10.0.0.1", 1), 2**63, "no")
    assert messages.decode(messages.encode_refusal(refusal)) == refusal


@given(st.integers(3, 4), st.data())
def test_a_hello_that_is_cut_short_is_held_against_its_sender(frame, data):
    frames = messages.encode_hello(HELLO)
    frames[frame] = frames[frame][: data.draw(st.integers(0, len(frames[frame]) - 1))]
    assert messages.decode(frames)[:2] == (HELLO.sender, None)


@given(
    st.sampled_from([b"hello", b"refuse", b"?"]),
    st.sampled_from([b"host:1", b"host", b":", b"\xff:1"]),
    st.lists(
        st.binary(max_size=20)
        | st.dictionaries(
            st.sampled_from(["version", "fields", "room", "reason", "kv_pages", "state_items"]),
            json_values | st.just(1) | st.just(dict(PLAIN.fields)),
        ).map(lambda document: json.dumps(document).encode())
        | st.just(PLAIN.encode()),
        max_size=3,
    ),
)
def test_any_frames_give_a_message_or_a_handshake_error(kind, sender, bodies):
    with contextlib.suppress(HandshakeError):
        message = messages.decode([messages.TAG, kind, sender, *bodies])
        assert isinstance(message, Hello) or message.reason.isprintable()


@given(st.sampled_from(sorted(PLAIN.fields)), json_values)
def test_a_peers_value_stays_one_line_of_text(name, value):
    data = json.dumps({"version": 1, "fields": {**PLAIN.fields, name: value}}).encode()
    with contextlib.suppress(HandshakeError):
        theirs = Description.decode(data)
        assert (mismatch(theirs, PLAIN) or "").isprintable()
        assert (mismatch(PLAIN, theirs) or "").isprintable()


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_every_sender_has_a_transfer_rank_of_its_own(tp_size, cp_size, pp_size, shards):
    topology = Topology(cp_size, pp_size, shards)
    senders = [rank for tp in range(tp_size) for rank in topology.senders(tp, range(pp_size))]
    assert len(set(senders)) == tp_size * pp_size * (cp_size if shards else 1)


def test_a_stage_without_a_component_has_no_bound_for_it():
    assert out_of_bounds("prefill", Bounds(9, (4, 0), 2), [8], [[3], [77]], 1) is None
    assert "state page 4" in out_of_bounds("prefill", Bounds(9, (4, 0), 2), [8], [[4], []], 1)


def test_an_offer_arrives_whole_and_a_damaged_one_is_passed_over():
    offer = Offer(
        IPC, bytes(16), bytes(16), bytes(range(16)), 4096, (Allocation(4096, 512, b"h" * 64),)
    )
    *frames, last = messages.encode_hello(HELLO._replace(offer=offer))
    assert messages.decode([*frames, last]).offer == offer
    for damaged in (b"", last[:-1], last[:-80], b"\x09" + last[1:], last + last[-80:] * 4096):
        assert messages.decode([*frames, damaged]).offer is None
