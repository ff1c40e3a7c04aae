import pkgutil
from types import SimpleNamespace

import pytest
import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sgl_dsv4_pools.bench.runtime import publish_settings
from sgl_dsv4_pools.config.features import FEATURES
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.plugin import entry, seams
from sgl_dsv4_pools.plugin.rank import Rank
from sgl_dsv4_pools.plugin.seams import StartupError, apply_hook, require_seams


@pytest.fixture
def hooks(monkeypatch):
    """The hooks that a rank asks for, kept out of this process's SGLang."""
    asked = {}
    monkeypatch.setattr(seams, "apply_hook", lambda target, _, hook: asked.update({target: hook}))
    publish_settings("cpu", ["--disaggregation-mode", "prefill"])
    return asked


def test_an_untested_release_with_known_seams_runs_with_a_warning(hooks, monkeypatch, caplog):
    monkeypatch.setattr(sglang, "__version__", "1.2.0")
    require_seams(FEATURES, "1.2.0")
    Rank(Settings(True)).apply_hooks()
    assert "SGLang 1.2.0 is untested" in caplog.text
    assert seams.KV_CLASS in hooks


def test_a_moved_seam_is_named(hooks, monkeypatch):
    manager = pkgutil.resolve_name("sglang.srt.disaggregation.nixl.conn.NixlKVManager")
    monkeypatch.setattr(manager, "send_kvcache", lambda self, peer, pages: None)
    with pytest.raises(
        StartupError, match=r"send_kvcache takes \(self peer pages\).*disable handoff"
    ):
        Rank(Settings(True)).apply_hooks()
    Rank(Settings(True, frozenset({"handoff", "pairing"}))).apply_hooks()
    assert seams.KV_CLASS not in hooks


def test_a_missing_seam_gets_past_sglangs_plugin_loader(monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_DSV4_POOLS", "1")
    monkeypatch.delattr(pkgutil.resolve_name(seams.TOKEN_POOL), "_make_indexer_pool")
    with pytest.raises(SystemExit, match="_make_indexer_pool is gone"):
        entry.register()


def test_a_hook_that_does_not_apply_raises():
    with pytest.raises(StartupError, match=r"Scheduler\.no_such_method did not apply"):
        apply_hook(f"{seams.SCHEDULER}.no_such_method", HookType.AFTER, print)


def test_a_target_that_another_plugin_has_hooked_is_hooked_too(monkeypatch):
    monkeypatch.setattr("colorsys.rgb_to_hsv", lambda: "stock")
    monkeypatch.setattr(HookRegistry, "_patched", {"colorsys.rgb_to_hsv"})
    apply_hook("colorsys.rgb_to_hsv", HookType.AFTER, lambda result: f"{result}, ours")
    assert pkgutil.resolve_name("colorsys.rgb_to_hsv")() == "stock, ours"


def test_staging_comes_out_of_the_kv_budget(hooks):
    Rank(Settings(True, staging_mb=100)).apply_hooks()
    assert hooks[seams.KV_BUDGET](1000 << 20) == 900 << 20
    with pytest.raises(StartupError, match="Lower --dsv4-pools-staging-mb"):
        hooks[seams.KV_BUDGET](100 << 20)


def test_decode_context_parallelism_is_refused(hooks):
    publish_settings(
        "cpu", ["--disaggregation-mode", "decode", "--tp-size", "2", "--dcp-size", "2"]
    )
    with pytest.raises(StartupError, match="Drop --dcp-size"):
        Rank(Settings(True)).apply_hooks()


def test_a_failed_requests_pages_are_held_for_as_long_as_sglang_waits(hooks, monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", "900")
    Rank(Settings(True)).apply_hooks()
    queue = SimpleNamespace(deferred_kv_release_timeout=30.0)
    hooks[seams.DECODE_QUEUE](None, queue)
    assert queue.deferred_kv_release_timeout == 900
