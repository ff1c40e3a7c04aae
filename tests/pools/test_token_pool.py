"""Our pools and `Layout` beside SGLang's own. `test_releases.py` reruns this on older ones."""

from dataclasses import replace

import pytest
import sglang
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.srt.mem_cache import deepseek_v4_memory_pool as stock
from support import MTP, SMALL, V41

from sgl_dsv4_pools import CacheOptions, Layout
from sgl_dsv4_pools.geometry.model import PRESETS, ModelShape
from sgl_dsv4_pools.geometry.regions import RegistrationError
from sgl_dsv4_pools.pools.buffers import IndexerPool, KVPool
from sgl_dsv4_pools.pools.token_pool import TokenToKVPool
from sgl_dsv4_pools.testing.rigs.runtime import build_allocator, build_pool, publish_settings

HAS_THE_FAULT = sglang.__version__ == "0.5.21"
CASES = {
    "flash": (PRESETS["flash"], CacheOptions()),
    "pro": (PRESETS["pro"], CacheOptions()),
    "fp4-indexer": (SMALL, CacheOptions(indexer_format="fp4")),
    "mtp": (SMALL, CacheOptions(draft_tokens=4)),
    "bf16-state": (SMALL, CacheOptions(state_dtype="bfloat16")),
    "online": (SMALL, CacheOptions(online_c128=True)),
    "trtllm": (SMALL, CacheOptions(kv_layout="uniform_fp8")),
    "sm120": (SMALL, CacheOptions(window_page_size=64)),
    "stage": (PRESETS["flash"], CacheOptions(layers=range(11, 16))),
    "stage-without-c128": (SMALL, CacheOptions(layers=range(3))),
    "fp4-records": (SMALL, CacheOptions(kv_layout="v41", compressed_kv_layout="fp4")),
    "v41-on-hopper": (V41, CacheOptions()),
    "v41": (V41, CacheOptions(kv_layout="v41", draft_tokens=4)),
    "v41-fp8": (V41, CacheOptions(kv_layout="v41", compressed_kv_layout="fp8")),
    "v41-new": (V41, CacheOptions(kv_layout="v41_new")),
    "v41-stage": (V41, CacheOptions(layers=range(3, 7))),
}


@pytest.fixture(autouse=True)
def default_settings():
    publish_settings("cpu")


def pool_builder(shape, options, monkeypatch):
    """Sets SGLang up as an operator would to get `options`."""
    if options.kv_layout == "v41_new" and not hasattr(stock.KVLayout, "V41_NEW"):
        pytest.skip("this release has no interleaved layouts")
    flags = [*MTP] if options.draft_tokens else []
    flags += ["--enable-deepseek-v4-fp4-indexer"] * (options.indexer_format == "fp4")
    more = {"compressed_kv_layout": options.compressed_kv_layout}
    if options.kv_layout == "uniform_fp8":
        flags += ["--dsv4-attn-backend", "trtllm"]
    else:
        more["kv_layout"] = options.kv_layout
    if options.layers:
        more |= {"start_layer": options.layers.start, "end_layer": options.layers.stop}
    if options.window_page_size == 64:
        monkeypatch.setattr(stock, "get_platform", lambda: type("SM120", (), {"is_sm120": True}))
        monkeypatch.setenv("SGLANG_OPT_SM120_DIRECT_SWA_KV", "1")
    monkeypatch.setenv("SGLANG_DSV4_COMPRESS_STATE_DTYPE", options.state_dtype)
    monkeypatch.setattr(stock, "ONLINE_C128", options.online_c128)  # read at import
    publish_settings("cpu", flags)
    return lambda pool_class, shape=shape: build_pool(pool_class, shape, 2048, "cpu", **more)


def tensor_of(pool, entry):
    if entry.name == "window":
        return pool.get_swa_raw_buffer(entry.layer)
    if entry.name.endswith("indexer_state"):
        return pool.get_indexer_compress_states(entry.layer).kv_score_buffer.kv_score
    if entry.name.endswith("state"):
        return pool.get_attention_compress_states(entry.layer).kv_score_buffer.kv_score
    if entry.name.endswith("indexer"):
        return pool.get_index_k_with_scale_buffer(entry.layer)
    return pool.get_extra_key_buffer(entry.layer)


def registered(pool):
    infos = (
        pool.get_contiguous_buf_infos(),
        pool.get_state_buf_infos(),
        pool.get_request_state_buf_infos(),
    )
    return [region for info in infos for region in zip(*info, strict=True)]


def page_counts(pool):
    _, lengths, items = pool.get_contiguous_buf_infos()
    return [length / item for length, item in zip(lengths, items, strict=True)]


@pytest.mark.parametrize(("shape", "options"), CASES.values(), ids=CASES)
def test_layout_and_pools_agree_with_sglang(shape, options, monkeypatch):
    build = pool_builder(shape, options, monkeypatch)
    theirs, ours = build(stock.DeepSeekV4TokenToKVPool), build(TokenToKVPool)
    layout = Layout(shape, options)
    entries = [e for e in (*layout.kv_entries, *layout.state_entries) if e.component != "draft"]

    for pool in (theirs, ours):
        for entry, (address, length, item) in zip(entries, registered(pool), strict=True):
            tensor = tensor_of(pool, entry)
            assert (address, item) == (tensor.data_ptr(), entry.page_bytes), entry
            assert length <= tensor.nbytes
    for entry in entries:
        mine, other = tensor_of(ours, entry), tensor_of(theirs, entry)
        assert (mine.dtype, mine.stride()) == (other.dtype, other.stride())
        assert len(mine) == len(other) or (HAS_THE_FAULT and entry.name == "c4_indexer")
    for ratio, indexer in ours.index_pools.items():
        assert indexer.index_k_rne == theirs.index_pools[ratio].index_k_rne
    assert set(page_counts(ours)) == {2048 // 256 + 1}
    assert all(length % item == 0 for _, length, item in registered(ours))
    assert ours.layout.options == replace(options, layers=layout.layers)
    assert ours.mem_usage * 2**30 == sum(tensor_of(ours, entry).nbytes for entry in entries)
    assert theirs.mem_usage == 0

    if options.draft_tokens:
        draft = build(TokenToKVPool, ModelShape((0,)))
        assert [item for *_, item in registered(draft)] == [layout.state_entries[-1].page_bytes]


def test_the_page_count_fault():
    shape = ModelShape((4, 128))
    theirs = build_pool(stock.DeepSeekV4TokenToKVPool, shape, 8192, "cpu")
    ours = build_pool(TokenToKVPool, shape, 8192, "cpu")
    assert page_counts(theirs) == ([36, 33, 160] if HAS_THE_FAULT else [36, 36, 160])
    assert page_counts(ours) == [33, 33, 33]
    assert [len(tensor_of(ours, entry)) for entry in ours.layout.kv_entries] == [36, 36, 160]
    assert isinstance(ours.c4_indexer_kv_pool, IndexerPool)
    assert all(isinstance(pool, KVPool) for pool in (ours.swa_kv_pool, *ours.kv_pools.values()))


@settings(max_examples=20)
@given(st.integers(256, 20_000), st.sampled_from([ModelShape((4, 128)), V41]))
def test_the_highest_index_handed_out_is_writable_and_registered(tokens, shape):
    pool = build_pool(TokenToKVPool, shape, tokens, "cpu")
    allocator = build_allocator(pool)
    highest, highest_window = (
        int(paged.alloc(paged.available_size()).max())
        for paged in (allocator.full_attn_allocator, allocator.swa_attn_allocator)
    )
    assert set(page_counts(pool)) == {highest // 256 + 1}
    entries = (*pool.layout.kv_entries, *pool.layout.state_entries)
    for entry, (_, length, item) in zip(entries, registered(pool), strict=True):
        if entry.component != "request":
            end = ((highest if entry.component == "kv" else highest_window) // 256 + 1) * item
            tensor_of(pool, entry).view(torch.uint8).view(-1)[end - 1] = 1
            assert end <= length


def test_hisparse_keeps_sglangs_registration():
    theirs, ours = (
        build_pool(pool_class, SMALL, 8192, "cpu", enable_hisparse=True, c4_size=512)
        for pool_class in (stock.DeepSeekV4TokenToKVPool, TokenToKVPool)
    )
    assert page_counts(ours)[0] == page_counts(theirs)[0] == 12
    assert page_counts(ours)[-1] == 160


def test_a_window_kept_by_request_keeps_sglangs_state_registration():
    publish_settings(
        "cpu", ["--enable-encoder-swa-bounded-replay", "--chunked-prefill-size", "512"]
    )
    theirs, ours = (
        build_pool(pool_class, V41, 2048, "cpu")
        for pool_class in (stock.DeepSeekV4TokenToKVPool, TokenToKVPool)
    )
    assert ours.request_window is not None
    assert ours.get_state_buf_infos()[1:] == theirs.get_state_buf_infos()[1:]
    assert set(page_counts(ours)) == {9}


def test_a_pool_too_small_for_its_page_ids_is_not_registered():
    pool = build_pool(TokenToKVPool, SMALL, 8192, "cpu", c4_size=1024)
    with pytest.raises(RegistrationError, match="c4 of layer 2 holds 20 pages where 33"):
        pool.get_contiguous_buf_infos()
