"""For how long memory is held where nothing proves that its writes have ended."""

from sglang.srt.environ import envs

# SGLang's waiting timeout is no guide: public recipes set it to 28 hours.
_HOLD_LIMIT_S = 300.0


def release_timeout_s() -> float:
    """SGLang's own hold. Without an acknowledgement ours is never shorter."""
    return envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.get()


def hold_limit_s() -> float:
    """For a write that can be neither seen nor fenced off."""
    is_given = envs.SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT.is_set()
    return release_timeout_s() if is_given else _HOLD_LIMIT_S


def retransmission_limit_s() -> float:
    """For which prefill tries to reach a silent decode. It stops well before decode's hold ends."""
    return hold_limit_s() / 5
