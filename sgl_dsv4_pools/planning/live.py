"""Running servers, checked by what they publish at `/server_info`."""

import json
import re
from collections.abc import Sequence
from itertools import product
from typing import Any

from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.config.sglang_settings import SETTINGS
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import HOPPER, ROLES, Launch, Typed
from sgl_dsv4_pools.planning.check import CheckReport, shapes_of
from sgl_dsv4_pools.planning.rules.pair import live_pair_findings
from sgl_dsv4_pools.protocol.description import Description, HandshakeError, shown
from sgl_dsv4_pools.protocol.weights import WeightDigests, weights_mismatch
from sgl_dsv4_pools.verify.fleet import our_states, server_info, servers_behind

# What a server without the plugin does not say.
_FROM_VARIABLES = (
    *("kv_layout", "compressed_kv_layout", "state_dtype", "online_c128"),
    *("window_page_size", "ring_rows"),
)


def check_live(urls: Sequence[str], model: ModelShape | None, api_key: str | None) -> CheckReport:
    """Every prefill against every decode of its model."""
    servers = servers_behind(urls, api_key)
    infos = {url: server_info(url, api_key) for url in servers}
    launches = [_launch(url, info) for url, info in infos.items()]
    if len(urls) == 2 and servers == list(urls):
        pairs, findings = [launches], _misplaced(launches)
    else:
        by_role = ([side for side in launches if side.role == role] for role in ROLES)
        pairs, findings = [list(pair) for pair in product(*by_role)], []
        names = {url: info.get("served_model_name") for url, info in infos.items()}
        pairs = [pair for pair in pairs if names[pair[0].place] == names[pair[1].place]] or pairs
        paired = {side.place for pair in pairs for side in pair}
        message = "this server has no peer among those given. Add its peers, or give the router."
        findings += [Finding("warning", url, message) for url in servers if url not in paired]
    for pair in () if any(f.severity == "error" for f in findings) else pairs:
        with_whom = f" (Between {pair[0].place} and {pair[1].place}.)"
        for finding in _check_pair(pair, [infos[side.place] for side in pair], model):
            if finding.severity == "error" and len(pairs) > 1:
                finding = finding._replace(message=finding.message + with_whom)
            findings.append(finding)
    return CheckReport(findings, max(len(pairs), 1))


def _misplaced(pair: Sequence[Launch]) -> list[Finding]:
    return [
        Finding(
            "error",
            side.place,
            f"this server's --disaggregation-mode is {side.role}, not {role}. "
            "Give prefill's URL first, then decode's.",
        )
        for side, role in zip(pair, ROLES, strict=True)
        if side.role != role
    ]


def _check_pair(
    pair: Sequence[Launch], infos: Sequence[dict[str, Any]], model: ModelShape | None
) -> list[Finding]:
    described, has_pairing, notes = [], [], []
    for side, info in zip(pair, infos, strict=True):
        try:
            published = _published(info)
        except HandshakeError as error:
            return [Finding("error", side.place, f"this server cannot be paired with: {error}.")]
        has_pairing.append(published is not None)
        if published is None:
            shape = model or shapes_of([side])[0]
            fields = side.description(shape, HOPPER).fields
            published = Description({k: v for k, v in fields.items() if k not in _FROM_VARIABLES})
            message = (
                f"{side.role} publishes no cache layout, so its flags were checked but not its "
                "KV layout, state dtype or online compression. Run it with --enable-dsv4-pools."
            )
            notes.append(Finding("warning", side.place, message))
        described.append(published)
    if any(has_pairing) and not all(has_pairing):
        described = list(map(_without_draft_layers, described))
    release = min(str(info.get("version", FULL_RELEASE)) for info in infos)
    if reason := weights_mismatch(*map(_weights, infos)):
        notes.insert(0, Finding("error", pair[1].place, reason))
    return [*live_pair_findings(pair, described, has_pairing, release), *notes]


def _without_draft_layers(description: Description) -> Description:
    """A server counts the window-only layers that end its config; a `ModelShape` does not."""
    ratios = re.sub("(,0)+$", "", str(description.fields["ratios"]))
    return Description(
        {**description.fields, "ratios": ratios, "num_layers": ratios.count(",") + 1}
    )


def _launch(url: str, info: dict[str, Any]) -> Launch:
    values = {flag: info.get(flag[2:].replace("-", "_")) for flag in SETTINGS if flag[0] == "-"}
    return Launch((Typed(k, str(v), url) for k, v in values.items() if v is not None), url)


def _published(info: dict[str, Any]) -> Description | None:
    if (state := _our_state(info)) is None:
        return None
    # Without the rest, such as canaries, which would exceed a handshake's limit.
    handshake = {key: state.get(key) for key in ("version", "fields")}
    return Description.decode(json.dumps(handshake).encode())


def _weights(info: dict[str, Any]) -> WeightDigests:
    stated = (_our_state(info) or {}).get("weights")
    digests = stated.items() if isinstance(stated, dict) else ()
    return {shown(name): digest for name, digest in digests if type(digest) is int}


def _our_state(info: dict[str, Any]) -> Any:
    return next(iter(our_states(info)), None)
