"""The places where we touch SGLang, and applying hooks so that a failure is not swallowed."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

from sgl_dsv4_pools.config.features import BEST_FIT, GATHER, HANDOFF, HOST, INDEXER, PAIRING, POOLS

POOL_MODULE = "sglang.srt.mem_cache.deepseek_v4_memory_pool"
TOKEN_POOL = f"{POOL_MODULE}.DeepSeekV4TokenToKVPool"
SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
SCHEDULER_STATE = f"{SCHEDULER}.get_internal_state"
KV_CLASS = "sglang.srt.disaggregation.utils.get_kv_class"
KV_BUDGET = (
    "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes"
)
DECODE_PREALLOC = "sglang.srt.disaggregation.decode.alloc_for_decode_prealloc"
DECODE_QUEUE = "sglang.srt.disaggregation.decode.DecodeTransferQueue.__init__"
BOOTSTRAP_ROUTES = "sglang.srt.disaggregation.common.conn.CommonKVBootstrapServer._setup_routes"
_ASSEMBLER = "sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler"
HOST_SIZING = "sglang.srt.mem_cache.hicache_auto_size.auto_size_hicache"
HOST_PAGES = f"{_ASSEMBLER}._deepseek_v4_num_host_pages"
RADIX_CACHE = "sglang.srt.mem_cache.registry.create_unified_radix_cache"
ATTENTION = "sglang.srt.layers.attention.deepseek_v4_backend.DeepseekV4AttnBackend"
VERIFY_METADATA = f"{ATTENTION}.make_forward_metadata_from_raw_verify"
DECODE_METADATA = f"{ATTENTION}.make_forward_metadata_from_raw_decode"
_C4_MIXIN = "sglang.srt.layers.attention.dsv4.indexer.C4IndexerBackendMixin"
C4_INDEXER = f"{_C4_MIXIN}.forward_c4_indexer"

_CACHE = "sglang.srt.mem_cache.unified_radix_cache.UnifiedRadixCache"
_CONTROLLER = "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller.HybridCacheController"
_ENGINE = "sglang.srt.mem_cache.l2_transfer.L2TransferEngine"
_RECEIVER = "sglang.srt.disaggregation.common.conn.CommonKVReceiver"
_COMMON = "sglang.srt.disaggregation.common.conn.CommonKVManager"
_NIXL = "sglang.srt.disaggregation.nixl.conn.NixlKVManager"
_MOONCAKE = "sglang.srt.disaggregation.mooncake.conn.MooncakeKVManager"
_ALLOCATOR = "sglang.srt.mem_cache.allocator.paged.PagedTokenToKVPoolAllocator"
_INDEXER = "self size page_size dtype index_head_dim layer_num device enable_memory_saver force_fp4"
_QUEUE_CHUNK = (
    "self bootstrap_room kv_indices index_slice is_last_chunk aux_index state_indices "
    "num_kv_tokens wait_event indices_event trace_ctx"
)

# By feature: what it hooks, overrides or calls, with the parameter names that we know it by.
SIGNATURES: dict[str, list[tuple[str, ...]]] = {
    POOLS: [
        (f"{SCHEDULER}.__init__", "self server_args port_args"),
        (f"{SCHEDULER}.init_model_config", "self"),
        (f"{POOL_MODULE}.DeepSeekV4SingleKVPool._create_buffers", "self"),
        (f"{POOL_MODULE}.DeepSeekV4SingleKVPool.create_buffer", "self num_pages"),
        (f"{POOL_MODULE}.DeepSeekV4IndexerPool._create_buffer", "self"),
        (
            f"{TOKEN_POOL}._make_kv_pool",
            "self size page_size dtype layer_num device enable_memory_saver global_page_size "
            "cls kv_layout",
        ),
        (
            f"{TOKEN_POOL}._make_indexer_pool",
            f"{_INDEXER} global_page_size index_k_page8",
            _INDEXER,
        ),
        (f"{TOKEN_POOL}.get_contiguous_buf_infos", "self"),
        (f"{TOKEN_POOL}.get_state_buf_infos", "self"),
        (f"{TOKEN_POOL}.get_request_state_buf_infos", "self"),
    ],
    HANDOFF: [
        (KV_CLASS, "transfer_backend class_type"),
        ("sglang.srt.disaggregation.transport.base.Transport.write_all", "self remote copies"),
        (f"{_COMMON}.conclude_transfer", "self bootstrap_room status targets failure_reason"),
        (f"{_COMMON}._forget_sends", "self bootstrap_room"),
        (f"{_NIXL}.add_transfer_request", _QUEUE_CHUNK),
        (f"{_NIXL}.init_engine", "self"),
        (f"{_NIXL}.send_kvcache", "self peer_name prefill_kv_indices dst_kv_indices"),
        (f"{_NIXL}._build_transfer_dst_indices", "self peer_info n_src n_dst"),
        (f"{_MOONCAKE}.add_transfer_request", _QUEUE_CHUNK),
        (
            f"{_MOONCAKE}._send_kvcache_generic",
            "self mooncake_session_id item_lens prefill_data_indices dst_data_indices executor "
            "state_type force_flat src_layer_ids dst_layer_ids dst_device_data_indices "
            "dst_device_entries dst_item_lens bootstrap_room src_keys dst_keys",
        ),
        (f"{_MOONCAKE}._transfer_copies", "self mooncake_session_id copies"),
        (
            f"{_MOONCAKE}._generic_entry_pairs",
            "self num_src_entries num_dst_entries item_lens dst_item_lens state_type force_flat "
            "src_layer_ids dst_layer_ids",
        ),
    ],
    GATHER: [
        (KV_BUDGET, "self pre_model_load_memory"),
        (f"{_NIXL}._register_staging_memory", "self ptr size"),
        (f"{_MOONCAKE}._register_staging_memory", "self ptr size"),
    ],
    PAIRING: [
        (KV_CLASS, "transfer_backend class_type"),
        (BOOTSTRAP_ROUTES, "self"),
        (SCHEDULER_STATE, "self recv_req"),
        (f"{_COMMON}._register_topology_row", "self url payload"),
        (f"{_COMMON}._serve_control_messages", "self recv parse handle"),
        (f"{_COMMON}.try_ensure_parallel_info", "self bootstrap_addr"),
        (f"{_COMMON}._check_prefill_state_entries", "self info"),
        (f"{_COMMON}._resolve_rank_mapping", "self info"),
        (f"{_COMMON}._prefill_unique_rank", "self"),
        (f"{_COMMON}.prepare_send_state_indices", "self state_indices"),
        (f"{_COMMON}.get_mla_kv_ptrs_with_pp", "self src_kv_ptrs dst_kv_ptrs state_type"),
        (f"{_COMMON}.poison_deferred_ack_room", "self room"),
        (f"{_COMMON}._maybe_ack_drained_abort", "self room"),
        (f"{_COMMON}.awaits_dequeued_chunk", "self bootstrap_room"),
        (f"{_COMMON}._handle_node_failure", "self failed_bootstrap_addr"),
        (f"{_COMMON}.note_abort_ack", "self bootstrap_room prefill_rank generation"),
        (f"{_RECEIVER}.init", "self prefill_dp_rank"),
        (f"{_RECEIVER}._register_kv_args", "self"),
        (f"{_RECEIVER}._send_abort_notification", "self force_arm"),
        (
            f"{_RECEIVER}._get_bootstrap_info_from_server",
            "self prefill_dp_rank prefill_cp_rank target_tp_rank target_pp_rank",
        ),
        *((f"{manager}._parse_prefill_inbound", "self msg") for manager in (_NIXL, _MOONCAKE)),
        *((f"{manager}._on_prefill_inbound", "self body") for manager in (_NIXL, _MOONCAKE)),
        *((f"{manager}.add_transfer_request", _QUEUE_CHUNK) for manager in (_NIXL, _MOONCAKE)),
        (f"{_NIXL}._await_handles", "self handles failure_seen"),
        (f"{_NIXL}._prepare_state_xfer", "self peer_info"),
        (
            f"{_NIXL}.maybe_send_extra",
            "self peer_name prefill_state_indices dst_state_data_ptrs dst_state_indices "
            "decode_tp_size decode_tp_rank dst_state_item_lens dst_state_dim_per_tensor "
            "dst_state_layer_ids packer packed_handles",
        ),
        (f"{_MOONCAKE}._validate_peer_state_layout", "self registration_info"),
        (
            f"{_MOONCAKE}.maybe_send_extra",
            "self req prefill_state_indices executor target_rank_registration_info",
        ),
    ],
    HOST: [
        (HOST_SIZING, "params draft_plan enabled"),
        (HOST_PAGES, "params kvcache page_size swa_page_size c128_attn_allocator"),
        (RADIX_CACHE, "ctx cache_class"),
        (f"{_ASSEMBLER}.register_stack_strategy", "strategy"),
        (f"{_ASSEMBLER}._evict_swa_for_device_alloc", "cache required_size"),
        (f"{_CONTROLLER}._move_op_indices", "self op"),
        (f"{_CONTROLLER}._move_write_operation", "self op"),
        (f"{_ENGINE}.submit_device_to_host", "self transfers after_stream"),
        (
            f"{_ENGINE}.submit_host_to_device",
            "self transfers transfer_layer_id_max start_event on_layer_done",
        ),
        (f"{_CACHE}._reset_full", "self"),
        (f"{_CACHE}.checkpoint_into_tree", "self req up_to kwargs"),
        (f"{_CACHE}._evict_device_leaf", "self node_id tracker"),
        (f"{_CACHE}._execute_and_commit_kv_backup", "self action write_back"),
        (
            f"{_CACHE}._execute_kv_backup",
            "self node_id device_value comp_xfers sidecar_xfers node_ids start_owner",
        ),
        (f"{_CACHE}._track_write_through_node", "self node_id lock_params publish_node_ids"),
        (f"{_CACHE}._fence_write_back_on_streams", "self"),
        (f"{_CACHE}.evict_host", "self num_tokens component_type"),
    ],
    INDEXER: [
        (
            C4_INDEXER,
            "self x q_lora c4_indexer forward_batch alt_streams enable_multi_stream q_lora_ready "
            "skip_compressor q_lora_quant",
        ),
        (
            f"{_C4_MIXIN}._forward_prepare_normal",
            "self x q_lora c4_indexer positions forward_batch skip_compressor q_lora_quant",
        ),
        (
            f"{_C4_MIXIN}._forward_prepare_multi_stream",
            "self x q_lora c4_indexer positions forward_batch alt_streams q_lora_ready",
        ),
        (VERIFY_METADATA, "self raw_metadata online_c128_state_slot_offset graph_backed"),
        (DECODE_METADATA, "self raw_metadata"),
    ],
    BEST_FIT: [
        (
            DECODE_PREALLOC,
            "storage allocator req fill_len delta_len prefix_len total_prefix_len prefix_indices "
            "uses_swa_tail window_tails req_to_token_pool tree_cache",
        ),
        (f"{_ALLOCATOR}._release_page_ids", "self page_ids"),
        (f"{_ALLOCATOR}.merge_and_sort_free", "self"),
    ],
}


class StartupError(RuntimeError):
    """With the flag on, the server cannot run as promised."""


def require_seams(features: Iterable[str], release: str) -> None:
    for feature in features:
        for target, *known in SIGNATURES.get(feature, ()):
            try:
                found = " ".join(inspect.signature(pkgutil.resolve_name(target)).parameters)
            except (ImportError, AttributeError) as error:
                raise _moved(feature, release, f"{target} is gone ({error})") from error
            if found not in known:
                raise _moved(feature, release, f"{target} takes ({found}), not ({known[0]})")


def apply_hook(target: str, kind: HookType, hook: Callable[..., Any]) -> None:
    """Hook `target` now, or raise.

    `HookRegistry.apply_hooks` only logs a failure, and passes over any target that
    another plugin has hooked already.
    """
    try:
        HookRegistry._apply_target(
            target, [(kind, hook, HookSource("dsv4_pools", "sgl-dsv4-pools"))]
        )
    except Exception as error:
        raise StartupError(
            f"dsv4-pools: the hook on {target} did not apply ({error}). "
            "Use a tested SGLang release, or start without --enable-dsv4-pools."
        ) from error


def _moved(feature: str, release: str, change: str) -> StartupError:
    way_out = (
        "start without --enable-dsv4-pools"
        if feature == POOLS
        else f"pass --dsv4-pools-disable {feature}"
    )
    return StartupError(
        f"dsv4-pools: in SGLang {release}, {change}. Use a tested release, or {way_out}."
    )
