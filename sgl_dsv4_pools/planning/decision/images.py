"""The image that a Dynamo worker needs, as Dynamo's own are for an older SGLang."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sgl_dsv4_pools.config.releases import DYNAMO_RELEASES, FULL_RELEASE, gets_every_feature, minor
from sgl_dsv4_pools.launchfiles.command import DYNAMO, Command, Software, Word
from sgl_dsv4_pools.launchfiles.launch import Launch
from sgl_dsv4_pools.launchfiles.runtime import runtime_of
from sgl_dsv4_pools.launchfiles.unknown import shown
from sgl_dsv4_pools.planning.decision.forms import Forms, Placed
from sgl_dsv4_pools.planning.decision.outline import Outline

_DOCKERFILE_DYNAMO = "1.6.1"  # the default in deploy/Dockerfile
# Any other image may hold what its server needs. srt-slurm calls Dynamo's "dynamo-sglang".
_STOCK_IMAGE = re.compile(
    r"((docker\.io/)?lmsysorg/sglang|(nvcr\.io[/#]nvidia/ai-dynamo/)?sglang-runtime|dynamo-sglang)"
    r"([:@].*)?"
)


class ImageAdvice(NamedTuple):
    changes: tuple[Placed, ...] = ()
    by_hand: str = ""  # what the image needs, where it cannot be replaced
    old: Word | None = None
    new: Software | None = None

    def applied(self, command: Command) -> Command:
        """To a worker or a frontend, if it has the image that goes."""
        if self.new and command.software.image == self.old:
            return replace(command, software=self.new)
        return command


def image_advice(command: Command, release: str, outline: Outline) -> ImageAdvice:
    stated, image = runtime_of(command), command.software.image
    if command.launcher != DYNAMO or not gets_every_feature(release) or image is None:
        return ImageAdvice()
    has_plugin = Launch(command.typed, command.place).plugin.enabled
    if stated.release == release and (has_plugin or not stated.is_assumed):
        return ImageAdvice()
    forms = Forms(command, outline)
    key = forms.image_key()
    if key is None or not _STOCK_IMAGE.fullmatch(image.text):
        need = (
            f"{image.place}: {shown(image.text)} must have SGLang {release}, Dynamo "
            f"{' or '.join(DYNAMO_RELEASES)} and this package. If it does not, build an image "
            "that does, as deploy/Dockerfile shows."
        )
        return ImageAdvice(by_hand=need)
    dynamo, reason = _build(stated.dynamo)
    name = f"dynamo-sglang-dsv4-pools:{dynamo}-sglang{FULL_RELEASE}"
    changes = (*forms.replacement(key, json.dumps(name), reason), *_no_install(command, outline))
    return ImageAdvice(changes, old=image, new=Software(Word(name, image.place)))


def _build(stated_dynamo: str | None) -> tuple[str, str]:
    """The Dynamo version, which stays the file's if that can run, and how to get the image."""
    built = "built from deploy/Dockerfile"
    if stated_dynamo is None or stated_dynamo == _DOCKERFILE_DYNAMO:
        return _DOCKERFILE_DYNAMO, built
    if minor(stated_dynamo) in DYNAMO_RELEASES:
        return stated_dynamo, f"{built} with --build-arg DYNAMO={stated_dynamo}"
    moved = f"it replaces Dynamo {stated_dynamo}, so use it for the frontend too"
    return _DOCKERFILE_DYNAMO, f"{built}; {moved}"


def _no_install(command: Command, outline: Outline) -> Iterator[Placed]:
    forms = Forms(command, outline)
    key = forms.in_recipe("dynamo", "install")
    if key and outline.recipe_value(command, "dynamo", "install").data is not False:
        yield from forms.replacement(key, "false", "that image has Dynamo already")
