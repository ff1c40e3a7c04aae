import pkgutil

import pytest
import sglang
from sglang.srt.disaggregation.nixl.conn import NixlKVManager

from sgl_dsv4_pools.compat import api_check, connectors, pools, server
from sgl_dsv4_pools.compat.api_check import StartupError, path_of, require_api
from sgl_dsv4_pools.config.features import FEATURES
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.plugin import entry
from sgl_dsv4_pools.plugin.start import Startup
from sgl_dsv4_pools.testing.rigs.runtime import publish_settings

KV_CLASS = connectors.PDFunctions.get_kv_class


@pytest.fixture
def hooks(monkeypatch):
    """The hooks that a rank asks for, kept out of this process's SGLang."""
    asked = {}
    monkeypatch.setattr(
        api_check, "apply_hook", lambda declared, _, hook: asked.update({declared: hook})
    )
    publish_settings("cpu", ["--disaggregation-mode", "prefill"])
    return asked


def start(**settings):
    Startup(Settings(True, **settings), None).apply_hooks()


def test_an_untested_release_with_known_seams_runs_with_a_warning(hooks, monkeypatch, caplog):
    monkeypatch.setattr(sglang, "__version__", "1.2.0")
    require_api(FEATURES, "1.2.0")
    start()
    assert "SGLang 1.2.0 is untested" in caplog.text
    assert KV_CLASS in hooks


def test_a_moved_seam_is_named_and_its_way_out_works(hooks, monkeypatch):
    monkeypatch.setattr(NixlKVManager, "send_kvcache", lambda self, peer, pages: None)
    with pytest.raises(
        StartupError, match=r"send_kvcache takes \(self peer pages\).*disable handoff,pairing"
    ):
        start()
    start(disabled=frozenset({"handoff", "pairing"}))
    assert KV_CLASS not in hooks


def test_a_missing_seam_gets_past_sglangs_plugin_loader(monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_DSV4_POOLS", "1")
    pool = pkgutil.resolve_name(path_of(pools.DeepSeekV4TokenToKVPool))
    monkeypatch.delattr(pool, "_make_indexer_pool")
    with pytest.raises(SystemExit, match="_make_indexer_pool is gone"):
        entry.register()


def test_staging_comes_out_of_the_kv_budget(hooks):
    start(staging_mb=100)
    budget = hooks[server.KVCacheConfigurator._profile_available_bytes]
    assert budget(1000 << 20) == 900 << 20
    with pytest.raises(StartupError, match="Lower --dsv4-pools-staging-mb"):
        budget(100 << 20)


def test_decode_context_parallelism_is_refused(hooks):
    publish_settings(
        "cpu", ["--disaggregation-mode", "decode", "--tp-size", "2", "--dcp-size", "2"]
    )
    with pytest.raises(StartupError, match="Drop --dcp-size"):
        start()
