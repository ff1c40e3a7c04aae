"""Which launcher and which SGLang release will run a command, and how that is known."""

import re
from typing import Literal, NamedTuple

from sgl_dsv4_pools.config.releases import (
    DYNAMO_RELEASES,
    FULL_RELEASE,
    TESTED_RELEASES,
    minor,
    nearest,
)
from sgl_dsv4_pools.launchfiles.command import DYNAMO, Command, Word
from sgl_dsv4_pools.launchfiles.unknown import MARK, shown

_VERSION = re.compile(r"v?(\d{1,4}\.\d{1,4}(?:\.\d{1,4})?)")
_STATED = r"{}[-_]?v?(\d{{1,4}}\.\d{{1,4}}\.\d{{1,4}})"


class Runtime(NamedTuple):
    launcher: str
    release: str  # of SGLang; always a tested one
    source: Literal["option", "pip", "image", "dynamo", "default"]
    reason: str  # a clause, such as "the image lmsysorg/sglang:v0.5.21 has it"
    place: str = ""  # of what the release was read from
    dynamo: str | None = None  # its version, if it is the launcher and the input gives that
    is_assumed: bool = False  # the input names no release, or one that is not tested

    def __str__(self) -> str:
        launcher = ""
        if self.launcher == DYNAMO:
            launcher = f" under Dynamo {self.dynamo}" if self.dynamo else " under Dynamo"
        assumed = " is assumed" if self.is_assumed else ""
        return f"SGLang {self.release}{assumed}{launcher}, as {self.reason}"


def runtime_of(command: Command, asked: str | None = None) -> Runtime:
    """`asked` is the release given by --sglang, which wins over all that the input says."""
    image, pinned_sglang, pinned_dynamo = command.software
    image_sglang, image_dynamo = _image_versions(image)
    dynamo = _version(pinned_dynamo) or image_dynamo
    version = dynamo.text if dynamo and command.launcher == DYNAMO else None
    default = Runtime(
        command.launcher, FULL_RELEASE, "default", "the input names no release", dynamo=version
    )
    if asked:
        return default._replace(release=asked, source="option", reason="--sglang names it")
    if sglang := _version(pinned_sglang):
        return _stated(default._replace(source="pip"), sglang, "pip installs")
    if image and image_sglang:
        subject = f"the image {shown(image.text).partition('@')[0][:120]} has"
        return _stated(default._replace(source="image"), image_sglang, subject)
    if shipper := image_dynamo or dynamo:  # installing Dynamo leaves an image's SGLang as it is
        return _shipped(default._replace(source="dynamo"), shipper)
    return default._replace(is_assumed=True)


def _stated(runtime: Runtime, sglang: Word, subject: str) -> Runtime:
    release = nearest(sglang.text, TESTED_RELEASES)
    is_tested = release == sglang.text
    reason = f"{subject} it" if is_tested else f"{subject} {sglang.text}, which is not tested"
    return runtime._replace(
        release=release, reason=reason, place=sglang.place, is_assumed=not is_tested
    )


def _shipped(runtime: Runtime, dynamo: Word) -> Runtime:
    known = nearest(dynamo.text, tuple(DYNAMO_RELEASES))
    is_tested = known == minor(dynamo.text)
    reason = f"Dynamo {known} ships it"
    if not is_tested:
        reason = f"Dynamo {known}, the nearest tested version, ships it"
    return runtime._replace(
        release=DYNAMO_RELEASES[known], reason=reason, place=dynamo.place, is_assumed=not is_tested
    )


def _version(word: Word | None) -> Word | None:
    found = _VERSION.match(word.text) if word else None
    return Word(found[1], word.place) if word and found else None


def _image_versions(image: Word | None) -> tuple[Word | None, Word | None]:
    """Of SGLang and of Dynamo, as far as the image's name and tag give them."""
    if image is None:
        return None, None
    last = MARK.sub("?", image.text).lower().partition("@")[0].rpartition("/")[2]
    name, _, tag = last.replace("+", ":").rpartition(":")  # enroot's files have + for / and :
    name = name.rpartition(":")[2]
    sglang, dynamo = (
        Word(found[1], image.place) if (found := re.search(_STATED.format(word), tag)) else None
        for word in ("sglang", "dynamo")
    )
    if leading := _version(Word(tag, image.place)):
        # An image that is built on one of theirs may have a version of its own.
        is_dynamos = "dynamo" in name or "sglang-runtime" in name
        if name == "sglang-runtime" or (is_dynamos and minor(leading.text) in DYNAMO_RELEASES):
            dynamo = dynamo or leading
        elif name == "sglang" or ("sglang" in name and leading.text in TESTED_RELEASES):
            sglang = sglang or leading
    return sglang, dynamo
