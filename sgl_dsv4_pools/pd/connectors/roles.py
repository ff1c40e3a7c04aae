"""Which role's state a manager gets."""

import logging

from sglang.srt.disaggregation.utils import DisaggregationMode

from sgl_dsv4_pools.compat.connectors import KVManager
from sgl_dsv4_pools.config.features import PAIRING
from sgl_dsv4_pools.pd.decode.rank import DecodeRank
from sgl_dsv4_pools.pd.deferred_release import defers_release
from sgl_dsv4_pools.pd.options import Options
from sgl_dsv4_pools.pd.prefill.rank import PrefillRank
from sgl_dsv4_pools.pd.rank import Rank

logger = logging.getLogger(__name__)


def make_rank(manager: KVManager, options: Options, mode: object, sees_ends: bool) -> Rank:
    """`sees_ends` is whether the backend shows when a failed write has stopped."""
    if PAIRING in options.features and not (sees_ends and defers_release()):
        logger.warning(
            "dsv4-pools: %s, so a failed request's pages are reused as SGLang reuses them, "
            "without proof that its writes have ended",
            "this Mooncake engine does not show a write's end"
            if defers_release()
            else "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE is off",
        )
    if mode == DisaggregationMode.PREFILL:
        return PrefillRank(manager, options, sees_ends)
    return DecodeRank(manager, options)
