"""Two running servers, judged by what they publish at `/server_info`."""

import http.client
import json
import re
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.config.sglang_settings import SETTINGS
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import parse_json
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.planning.check import shapes_of
from sgl_dsv4_pools.planning.findings import Finding
from sgl_dsv4_pools.planning.launch import HOPPER, ROLES, Launch, Typed
from sgl_dsv4_pools.planning.rules.pair import live_pair_findings
from sgl_dsv4_pools.protocol.description import STATE_KEY, Description, HandshakeError, shown
from sgl_dsv4_pools.protocol.weights import WeightDigests, weights_mismatch

LIMIT_MIB, TIMEOUT_S = 16, 10
# What a server without the plugin does not say.
_FROM_VARIABLES = (
    *("kv_layout", "compressed_kv_layout", "state_dtype", "online_c128"),
    *("window_page_size", "ring_rows"),
)


def check_live(urls: Sequence[str], model: ModelShape | None, api_key: str | None) -> list[Finding]:
    infos = [_fetch(url, api_key) for url in urls]
    pair = [_launch(url, info) for url, info in zip(urls, infos, strict=True)]
    misplaced = [
        Finding(
            "error",
            side.place,
            f"this server's --disaggregation-mode is {side.role}, not {role}. "
            "Give prefill's URL first, then decode's.",
        )
        for side, role in zip(pair, ROLES, strict=True)
        if side.role != role
    ]
    if misplaced:
        return misplaced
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
                "KV layout, state dtype or online compression. Run it with --enable-dsv4-pools, on "
                f"SGLang {FULL_RELEASE}."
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
    state = _our_state(info)
    return None if state is None else Description.decode(json.dumps(state).encode())


def _weights(info: dict[str, Any]) -> WeightDigests:
    stated = (_our_state(info) or {}).get("weights")
    digests = stated.items() if isinstance(stated, dict) else ()
    return {shown(name): digest for name, digest in digests if type(digest) is int}


def _our_state(info: dict[str, Any]) -> Any:
    states = info.get("internal_states")
    state = states[0] if isinstance(states, list) and states else None
    return state.get(STATE_KEY) if isinstance(state, dict) else None


def _fetch(url: str, api_key: str | None) -> dict[str, Any]:
    """Follows no redirect and uses no proxy, so the key goes to that server alone."""
    kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in kinds or not parts.hostname:
            raise ValueError("it is not an http or https URL")
        prefix = parts.path.rstrip("/").removesuffix("/server_info").removesuffix("/v1")
        connection = kinds[parts.scheme](parts.hostname, parts.port, timeout=TIMEOUT_S)
        with closing(connection):
            deadline = time.monotonic() + TIMEOUT_S
            connection.request("GET", f"{prefix}/server_info", headers=headers)
            reply, body = connection.getresponse(), bytearray()
            if reply.status != 200:
                hint = "; pass --api-key" * (reply.status in (401, 403))
                raise ValueError(f"HTTP {reply.status}{hint}")
            while chunk := reply.read1(1 << 16):
                body += chunk
                if len(body) > LIMIT_MIB << 20 or time.monotonic() > deadline:
                    raise ValueError(f"its answer is over {LIMIT_MIB} MiB or {TIMEOUT_S} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ConfigError(
            f"cannot get /server_info from {url} ({error}). Give the server's own HTTP address."
        ) from None
    info = parse_json(bytes(body), f"{url}'s /server_info")
    if not isinstance(info, dict) or "disaggregation_mode" not in info:
        raise ConfigError(f"{url} is not an SGLang server. Give its address, not the router's.")
    return info
