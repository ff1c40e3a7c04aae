"""A request and a batch, as each feature reads them."""

from collections.abc import Sequence
from typing import Any, Protocol

from sgl_dsv4_pools.compat.api_check import describes, requires
from sgl_dsv4_pools.config.features import (
    CHECKSUM,
    DECODE_CACHE,
    EARLY_SEND,
    HOST,
    PAIRING,
    RETRACTION,
    SHARD,
    VERIFY,
)
from sgl_dsv4_pools.config.releases import FULL_RELEASE

_REQ, _OLDER_MODULE = "srt.managers.req.Req", "srt.managers.schedule_batch."
_DIGESTS = (VERIFY, CHECKSUM)

requires("srt.sampling.sampling_params.SamplingParams", "max_new_tokens", needed_by=(PAIRING,))
requires(f"{_OLDER_MODULE}Req", "get_fill_ids", needed_by=(HOST,), before="0.5.22")


@describes(f"{_OLDER_MODULE}ReqKvInfo", needed_by=(HOST,), before="1")
@describes(
    "srt.managers.req.ReqKvInfo",
    needed_by=(HOST, EARLY_SEND, RETRACTION, SHARD, *_DIGESTS),
    since=FULL_RELEASE,
)
class ReqKvInfo(Protocol):
    req_pool_idx: int
    cache_protected_len: int


@describes(f"{_OLDER_MODULE}Req", needed_by=(HOST,), before="1")
@describes(_REQ, needed_by=(HOST,), since=FULL_RELEASE)
class HiCacheReq(Protocol):
    kv: ReqKvInfo
    origin_input_ids: Sequence[int]
    swa_branching_seqlen: int | None


@describes(_REQ, needed_by=(PAIRING,))
class PairingReq(Protocol):
    sampling_params: Any


@describes(_REQ, needed_by=(EARLY_SEND,))
class EarlySendReq(Protocol):
    rid: str
    kv: ReqKvInfo
    session: object
    pending_bootstrap: bool
    extend_end: int
    full_untruncated_fill_ids: Sequence[int]

    def finished(self) -> bool: ...


@describes(_REQ, needed_by=(DECODE_CACHE,))
class DecodeCacheReq(Protocol):
    origin_input_ids: Sequence[int]
    already_computed: int


@describes("srt.managers.req.ReqKvInfo", needed_by=(RETRACTION,))
class RetractionKvInfo(ReqKvInfo, Protocol):
    retraction_backup: Any


@describes(_REQ, needed_by=(RETRACTION,))
class RetractionReq(Protocol):
    kv: RetractionKvInfo
    seqlen: int


@describes(_REQ, needed_by=_DIGESTS)
class VerifyReq(Protocol):
    rid: str
    kv: ReqKvInfo
    retracted_stain: bool
    disagg_decode_prefix_len: int


@describes("srt.managers.req_types.FINISH_ABORT", needed_by=(CHECKSUM,))
class AbortReason(Protocol):
    message: str


@describes(_REQ, needed_by=(CHECKSUM,))
class ChecksumReq(VerifyReq, Protocol):
    metadata_buffer_index: int
    expected_kv_checksum: object
    finished_reason: AbortReason


@describes("srt.managers.req.ReqKvInfo", needed_by=(SHARD,))
class ShardingKvInfo(ReqKvInfo, Protocol):
    holds_kv: bool
    kv_committed_len: int


@describes(_REQ, needed_by=(SHARD,))
class ShardingReq(Protocol):
    kv: ShardingKvInfo
    full_untruncated_fill_ids: Sequence[int]


@describes("srt.managers.schedule_batch.", needed_by=(EARLY_SEND, RETRACTION, SHARD, *_DIGESTS))
class ScheduleBatch(Protocol):
    reqs: list[Any]
    chunked_req: object


@describes(
    "srt.mem_cache.memory_pool.ReqToTokenPool",
    "srt.disaggregation.decode.DecodeReqToTokenPool",
    needed_by=(PAIRING, RETRACTION, SHARD),
)
class ReqToTokenPool(Protocol):
    req_to_token: Any
    size: int
    pre_alloc_size: int
