"""What of Dynamo does not start on an SGLang release that is newer than its own."""

from collections.abc import Iterator

from sgl_dsv4_pools.config.flags import OPTIONS
from sgl_dsv4_pools.config.releases import DYNAMO_RELEASES, gets_every_feature, minor, nearest
from sgl_dsv4_pools.launchfiles.command import CHAT_PROCESSOR, Command, Word
from sgl_dsv4_pools.launchfiles.config_files import dynamo_option
from sgl_dsv4_pools.launchfiles.findings import Finding, Severity
from sgl_dsv4_pools.launchfiles.launch import Launch
from sgl_dsv4_pools.launchfiles.runtime import Runtime

_ENABLE = OPTIONS["enabled"]
_TOKENIZERS, _GATEWAYS = "--tokenizer-worker-num", "--gateway-workers"


def worker_findings(
    command: Command, launch: Launch, runtime: Runtime, is_strict: bool
) -> Iterator[Finding]:
    if not gets_every_feature(runtime.release):
        return
    severity, way_out = _severity(runtime, is_strict), _own_release(runtime)
    if runtime.dynamo and minor(runtime.dynamo) not in DYNAMO_RELEASES:
        message = (
            f"Dynamo {runtime.dynamo} is not known to start on SGLang {runtime.release}. "
            f"Use Dynamo {' or '.join(DYNAMO_RELEASES)}, with {_ENABLE.variable}=1."
        )
        yield Finding("warning", command.place, message)
        return
    if not launch.plugin.enabled:
        if runtime.source == "default":  # it most likely runs the SGLang that Dynamo ships
            return
        message = (
            f"Dynamo does not start on SGLang {runtime.release} without the plugin. "
            f"Set {_ENABLE.variable}=1, or {way_out}."
        )
        yield Finding(severity, command.place, message)
    tokenizers = Word(str(launch.lookup(_TOKENIZERS)), launch.place_of(_TOKENIZERS))
    for flag, count in ((_GATEWAYS, dynamo_option(command, _GATEWAYS)), (_TOKENIZERS, tokenizers)):
        if count and count.text.isdecimal() and count.text.lstrip("0") not in ("", "1"):
            message = (
                f"{flag} above 1 turns on Dynamo's gateway mode, which does not start on SGLang "
                f"{runtime.release}. Drop it, or {way_out}."
            )
            yield Finding(severity, count.place, message)


def frontend_findings(frontend: Command, runtime: Runtime, is_strict: bool) -> Iterator[Finding]:
    chosen = [item for item in frontend.typed if item.name in CHAT_PROCESSOR]
    if chosen and chosen[-1].text == "sglang" and gets_every_feature(runtime.release):
        message = (
            f"Dynamo's frontend does not start on SGLang {runtime.release} with SGLang's chat "
            f"processor. Drop {chosen[-1].name}, or {_own_release(runtime)}."
        )
        yield Finding(_severity(runtime, is_strict), chosen[-1].place, message)


def with_variable(finding: Finding) -> Finding:
    """Dynamo refuses the plugin's flag, so advice must name its variable."""
    return finding._replace(message=finding.message.replace(_ENABLE.flag, f"{_ENABLE.variable}=1"))


def _severity(runtime: Runtime, is_strict: bool) -> Severity:
    return "error" if is_strict and runtime.source != "default" else "warning"


def _own_release(runtime: Runtime) -> str:
    known = nearest(runtime.dynamo or "0", tuple(DYNAMO_RELEASES))
    return f"use SGLang {DYNAMO_RELEASES[known]}, which Dynamo {known} ships"
