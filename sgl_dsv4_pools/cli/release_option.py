"""The `--sglang` option, which `plan` and `check` share."""

from collections.abc import Callable

from sgl_dsv4_pools.config.releases import FULL_RELEASE, TESTED_RELEASES


def add_release_option(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--sglang",
        choices=TESTED_RELEASES,
        type=lambda text: text.removeprefix("v"),
        help="the release that will run it (default: that of the input's image or Dynamo "
        f"version, or else {FULL_RELEASE})",
    )
