import argparse

import pytest

from sgl_dsv4_pools import ConfigError
from sgl_dsv4_pools.config.flags import Settings, add_flags, given_flags, read_settings

ON = {"SGLANG_ENABLE_DSV4_POOLS": "1"}


def read(command_line="", **environment):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return read_settings(given_flags(parser.parse_args(command_line.split())), environment)


def test_off_unless_asked_for_whatever_else_is_set():
    assert read() == read(SGLANG_DSV4_POOLS_STAGING_MB="junk") == Settings(enabled=False)
    assert read(SGLANG_ENABLE_DSV4_POOLS="False") == read(SGLANG_ENABLE_DSV4_POOLS="") == Settings()


def test_every_flag_has_a_variable():
    flags = "--enable-dsv4-pools --dsv4-pools-disable gather,best-fit --dsv4-pools-staging-mb 8"
    variables = read(
        SGLANG_ENABLE_DSV4_POOLS=" True\r",
        SGLANG_DSV4_POOLS_DISABLE="Gather, best_fit,",
        SGLANG_DSV4_POOLS_STAGING_MB="8",
    )
    assert read(flags) == variables == Settings(True, frozenset({"gather", "best-fit"}), 8)


def test_a_flag_wins_over_its_variable():
    assert read(**ON).staging_bytes == 256 << 20
    assert (
        read("--dsv4-pools-staging-mb 0", **ON, SGLANG_DSV4_POOLS_STAGING_MB="8").staging_bytes == 0
    )


def test_a_parser_without_our_flags_gives_none():
    assert given_flags(argparse.Namespace(model_path="x")) == {}


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("SGLANG_ENABLE_DSV4_POOLS", "maybe", "must be 1 or 0"),
        ("SGLANG_DSV4_POOLS_DISABLE", "gahter", "'gahter'. Choose from handoff, gather"),
        ("SGLANG_DSV4_POOLS_STAGING_MB", "-1", "from 0 to 16,384"),
        ("SGLANG_DSV4_POOLS_STAGING_MB", "0.5", "whole number"),
    ],
)
def test_a_bad_value_names_its_source(variable, value, message):
    with pytest.raises(ConfigError, match=f"{variable}.*{message}"):
        read(**ON | {variable: value})
