"""The class of each feature, in the order in which they are hooked and started.

A class is named and not imported, because an older SGLang lacks what some of them import.
"""

import pkgutil

from sgl_dsv4_pools.compat.feature import Context, Feature
from sgl_dsv4_pools.config import features

# The features that are not here are parts of one that is, or run in the DP controller.
FEATURE_CLASSES = {
    features.POOLS: "pools.features:Pools",
    features.HANDOFF: "pd.features:KVTransfer",
    features.GATHER: "pd.features:Gather",
    features.PAIRING: "pd.features:Pairing",
    features.LAYOUT_CHECK: "pd.layout_check:LayoutCheck",
    features.WEIGHTS_CHECK: "pd.weights:WeightsCheck",
    features.HOST: "hicache.feature:HostTierFeature",
    features.STORAGE_CHECK: "hicache.storage.check:StorageCheckFeature",
    features.SPARSE_SWA: "hicache.storage.sparse_swa:SparseSWAFeature",
    features.NEIGHBOURS: "hicache.node.feature:NodeTierFeature",
    features.HOST_DIR: "hicache.node.feature:NodeTierFeature",
    features.INDEXER: "indexer.hooks:IndexerFeature",
    features.WINDOW_FIT: "pools.swa_fit:SWAFit",
    features.RETRACTION: "pd.decode.retraction:Retractions",
    features.DECODE_CACHE: "pd.decode.prefix_cache:DecodePrefixCache",
    features.VERIFY: "verify.canaries:Canaries",
    features.CHECKSUM: "verify.checksum:Checksums",
    features.EARLY_SEND: "pd.prefill.overlap:EarlySend",
    features.SHARD: "sharding.server.feature:Sharding",
    features.BEST_FIT: "pools.features:BestFitFeature",
}


def make_feature(name: str, context: Context) -> Feature:
    return pkgutil.resolve_name(f"sgl_dsv4_pools.{FEATURE_CLASSES[name]}")(context)
