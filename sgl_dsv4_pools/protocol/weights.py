"""Whether two ranks' cache-writing weights are the same, by their digests."""

from collections.abc import Mapping

from sgl_dsv4_pools.config.features import WEIGHTS_CHECK

# By "layer" or "layer/part". A rank states its own layers, and the parts that its GPU allows.
WeightDigests = Mapping[str, int]


def weights_mismatch(prefill: WeightDigests, decode: WeightDigests) -> str | None:
    differing = [name for name in prefill if prefill[name] != decode.get(name, prefill[name])]
    if not differing:
        return None
    first, layers = differing[0], [name.partition("/")[0] for name in differing]
    return (
        f"prefill and decode disagree on the weights, in {len(set(layers))} of their layers: layer "
        f"{layers[0]} has digest {prefill[first]:08x} on prefill, {decode[first]:08x} on decode. "
        "Serve the same checkpoint on both, or allow the difference with "
        f"--dsv4-pools-disable {WEIGHTS_CHECK}."
    )
