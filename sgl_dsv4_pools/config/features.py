"""Each feature, and the servers that it is for."""

from typing import NamedTuple

from sgl_dsv4_pools.config.releases import FULL_RELEASE, TESTED_RELEASES

_OLDEST = TESTED_RELEASES[0]
BACKENDS = ("nixl", "mooncake")
STORAGE_BACKENDS = ("file", "fast_file", "mooncake")  # that our host pools serve
# What a server must be or have, in the words of the start-up line.
PREFILL, DECODE, PD = "PD prefill", "PD decode", "PD servers"
HICACHE, ATTENTION_TP = "--enable-hierarchical-cache", "attention TP"
ASKED_INDEXER, PREFILLING = "--dsv4-pools-indexer", "servers that prefill"
DECODE_RADIX, DP = "--disaggregation-decode-enable-radix-cache", "data parallelism"
KV_CHECKSUM, OLDER = "--disaggregation-enable-kv-checksum", f"SGLang before {FULL_RELEASE}"
GPU, ASKED_SHARDS, WHOLE_PREFILL = "a GPU", "--dsv4-pools-shard-kv", "a prefill with whole pools"
ONE_ROLE, ONE_STAGE = "servers that keep their role", "one pipeline stage"
STORAGE, RADIX = "a storage backend", "servers that reuse prefixes"
CONTROLLER = "SGLang's Python server"  # the Rust one has a listener for each DP rank
ASKED_DIR, NEIGHBOURED = "--dsv4-pools-host-dir", "data parallelism or --dsv4-pools-host-dir"
NO_CP, NAMED_WEIGHTS = "servers without context parallelism", "servers that keep storage-check"
NO_SWA_PAGES = "encoder replay has no SWA pages"
UNSHARED = "the TP ranks do not share one host copy"  # found only once they have started


class Feature(NamedTuple):
    title: str
    serves: tuple[str, ...] = ()
    part_of: str | None = None  # turning that off turns this off
    needs_backend: bool = False  # one of `BACKENDS`
    since: str = "1"  # the first SGLang release that has what it needs


FEATURES: dict[str, Feature] = {}


def _declare(name: str, feature: Feature) -> str:
    FEATURES[name] = feature
    return name


POOLS = _declare("pools", Feature("our pools", since="0"))
HANDOFF = _declare("handoff", Feature("the KV transfer", (PREFILL,), needs_backend=True))
GATHER = _declare("gather", Feature("the gather", (PREFILL,), HANDOFF, needs_backend=True))
BEST_FIT = _declare("best-fit", Feature("best fit", (DECODE,)))
PAIRING = _declare("pairing", Feature("pairing", (PD,), needs_backend=True))
HOST = _declare("host", Feature("the host tier", (HICACHE,), since=_OLDEST))
HOST_SHARING = _declare(
    "host-sharing", Feature("a shared copy", (HICACHE, ATTENTION_TP), HOST, since=_OLDEST)
)
HOST_EXCHANGE = _declare(
    "host-exchange",
    Feature("loading by shares", (HICACHE, ATTENTION_TP, GPU), HOST_SHARING, since=_OLDEST),
)
# Not on decode, where SGLang may save a retracted request, with its unfinished page, to the tier.
SWA_TRIM = _declare(
    "swa-trim", Feature("keeping half of each SWA page", (HICACHE, PREFILLING, ONE_ROLE), HOST)
)
INDEXER = _declare("indexer", Feature("the bounded indexer", (ASKED_INDEXER,)))
WEIGHTS_CHECK = _declare("weights-check", Feature("the weights check", (PD,), PAIRING, True))
WINDOW_FIT = _declare("window-fit", Feature("fitting the SWA pool", (PREFILLING,)))
RETRACTION = _declare("retraction", Feature("retraction to host", (DECODE, ONE_ROLE, ONE_STAGE)))
DECODE_CACHE = _declare(
    "decode-cache", Feature("decode's cache", (DECODE, ONE_ROLE, DECODE_RADIX), needs_backend=True)
)
AFFINITY = _declare(
    "affinity", Feature("routing by prefix", (DECODE, ONE_ROLE, DECODE_RADIX, DP), DECODE_CACHE)
)
PREFILL_AFFINITY = _declare(
    "prefill-affinity",
    Feature(
        "routing prefill by prefix",
        (PREFILLING, DP, ONE_ROLE, RADIX, CONTROLLER),
        needs_backend=True,
    ),
)
LAYOUT_CHECK = _declare(
    "layout-check", Feature("the layout check", (PD, OLDER), PAIRING, True, since=_OLDEST)
)
VERIFY = _declare(
    "verify", Feature("digests for verify", (PD, ONE_STAGE, WHOLE_PREFILL), PAIRING, True)
)
CHECKSUM = _declare("checksum", Feature("the running check", (PD, KV_CHECKSUM), PAIRING, True))
MAPPED = _declare("mapped", Feature("copying into decode's pool", (PD, GPU), PAIRING, True))
EARLY_SEND = _declare("early-send", Feature("sending early", (PREFILL,), HANDOFF, True))
SHARD = _declare("shard", Feature("sharded KV", (ASKED_SHARDS,)))
STORAGE_CHECK = _declare(
    "storage-check", Feature("tying stored pages to the weights", (STORAGE,), since=_OLDEST)
)
SPARSE_SWA = _declare("sparse-swa", Feature("storing fewer SWA pages", (HICACHE, STORAGE), HOST))
_SHARED_TIER = (HICACHE, RADIX, ONE_STAGE, NO_CP, NAMED_WEIGHTS)
NEIGHBOURS = _declare(
    "neighbours", Feature("reading other ranks' host tiers", (*_SHARED_TIER, NEIGHBOURED), HOST)
)
HOST_DIR = _declare(
    "host-dir", Feature("a host tier that outlives its server", (ASKED_DIR, *_SHARED_TIER), HOST)
)

OPTIONAL_FEATURES = tuple(name for name in FEATURES if name != POOLS)
