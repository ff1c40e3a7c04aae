from dataclasses import replace

import pytest

from sgl_dsv4_pools import ConfigError
from sgl_dsv4_pools.config.availability import ServerKind, reasons_off, refuse_unavailable
from sgl_dsv4_pools.config.features import CONTROLLER, FEATURES, RADIX
from sgl_dsv4_pools.config.flags import Settings
from sgl_dsv4_pools.config.sglang_settings import CHANGES

PREFILL = ServerKind("1.0.1", frozenset({"prefill"}))
DECODE = ServerKind("1.0.1", frozenset({"decode"}))
ROUTED = ServerKind("1.0.1", dp_size=2)
PAIRS = "pairing weights-check"
HOSTED = ServerKind("1.0.1", hicache=True, attn_tp_size=2)


@pytest.mark.parametrize(
    ("settings", "server", "active", "reason"),
    [
        (
            {},
            PREFILL,
            f"pools handoff gather {PAIRS} window-fit verify mapped early-send",
            "for PD decode",
        ),
        ({}, DECODE, f"pools best-fit {PAIRS} retraction verify mapped", "for PD prefill"),
        ({}, ServerKind("1.0.1"), "pools window-fit", "for PD prefill"),
        ({}, replace(PREFILL, release="0.5.23"), "pools layout-check", "needs SGLang 1.0.1"),
        ({}, replace(PREFILL, backend="mori"), "pools window-fit", "mori keeps SGLang's own path"),
        ({}, replace(DECODE, hisparse=True), "pools", "HiSparse keeps SGLang's own path"),
        ({}, replace(PREFILL, untested_platform="NPU"), "", "NPU keeps SGLang's own path"),
        ({}, HOSTED, "pools host host-sharing host-exchange swa-trim window-fit", "for PD prefill"),
        ({}, replace(HOSTED, attn_tp_size=1), "pools host swa-trim window-fit", "for attention TP"),
        (
            {},
            replace(HOSTED, release="0.5.23"),
            "pools host host-sharing host-exchange",
            "needs SGLang 1.0.1",
        ),
        (
            {"disabled": {"host-sharing"}},
            replace(HOSTED, may_store=True),
            "pools host swa-trim window-fit storage-check sparse-swa",
            "--dsv4-pools-disable",
        ),
        ({"disabled": {"host"}}, HOSTED, "pools window-fit", "--dsv4-pools-disable"),
        (
            {"staging_mb": 0},
            PREFILL,
            f"pools handoff {PAIRS} window-fit verify mapped early-send",
            "--dsv4-pools-staging-mb 0",
        ),
        (
            {"disabled": {"gather"}},
            PREFILL,
            f"pools handoff {PAIRS} window-fit verify mapped early-send",
            "--dsv4-pools-disable",
        ),
        ({"disabled": {"pairing"}}, DECODE, "pools best-fit retraction", "--dsv4-pools-disable"),
        (
            {"retraction_mb": 0},
            DECODE,
            f"pools best-fit {PAIRS} verify mapped",
            "--dsv4-pools-retraction-mb 0",
        ),
        (
            {},
            replace(DECODE, pp_size=2),
            f"pools best-fit {PAIRS} mapped",
            "for one pipeline stage",
        ),
        (
            {"disabled": {"pairing", "retraction"}},
            replace(DECODE, decode_radix=True, dp_size=2),
            "pools best-fit decode-cache affinity",
            "--dsv4-pools-disable",
        ),
        ({}, ROUTED, "pools window-fit prefill-affinity", "for PD decode"),
        ({}, replace(ROUTED, reuses_prefixes=False), "pools window-fit", f"for {RADIX}"),
        ({}, replace(ROUTED, rust_server=True), "pools window-fit", f"for {CONTROLLER}"),
        (
            {"disabled": {"handoff", "pairing", "best-fit"}},
            replace(ROUTED, roles=frozenset({"prefill", "decode"})),
            "pools window-fit",
            "for servers that keep their role",
        ),
        (
            {"disabled": {"handoff"}},
            PREFILL,
            f"pools {PAIRS} window-fit verify mapped",
            "--dsv4-pools-disable",
        ),
    ],
)
def test_features(settings, server, active, reason):
    off = reasons_off(Settings(True, **settings), server)
    assert [feature for feature in FEATURES if feature not in off] == active.split()
    assert reason in off.values()


def test_a_flag_that_an_old_release_cannot_serve_is_refused_by_name():
    refuse_unavailable(Settings(True, staging_mb=0), "0.5.21")
    with pytest.raises(ConfigError, match=r"--dsv4-pools-staging-mb .* this is 0\.5\.21"):
        refuse_unavailable(Settings(True, staging_mb=32), "0.5.21")
    refuse_unavailable(Settings(True, host_window_fraction=0.2), "0.5.23")


def test_what_a_release_changed_holds_in_later_ones():
    def effects(release):
        return [
            c.effect
            for c in CHANGES["SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW"]
            if c.holds_in(release)
        ]

    assert effects("0.5.21") == []
    assert effects("0.5.23") == effects("0.5.24.post1") == ["deprecates it"]
    assert effects("1.0.1") == effects("1.10.0") == ["has removed it, and will not start with it"]
