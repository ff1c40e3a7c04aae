"""Running servers: their `/server_info`, and the list of them that a router or frontend keeps."""

import http.client
import json
import os
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import parse_json, whole_number
from sgl_dsv4_pools.protocol.description import STATE_KEY, shown
from sgl_dsv4_pools.protocol.readiness import INFO_ROUTE

LIMIT_MIB, TIMEOUT_S, MAX_SERVERS = 16, 10, 1024
Info = dict[str, Any]
# Dynamo's discovery does not list a worker's system port. Its operator gives them all this one.
_SYSTEM_PORT_VARIABLE, _SYSTEM_PORT = "DYN_SYSTEM_PORT", 9090


class HttpFailure(ValueError):
    """No answer, or not a good one."""


class NoSuchRoute(HttpFailure):
    """The server is there."""


def ask(url: str, path: str, key: str | None, body: object = None, wait_s: int = TIMEOUT_S) -> Any:
    """Follows no redirect and uses no proxy, so the key goes to that server alone."""
    kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
    headers = {"Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in kinds or not parts.hostname:
            raise ValueError("it is not an http or https URL")
        prefix = parts.path.rstrip("/").removesuffix("/server_info").removesuffix("/v1")
        connection = kinds[parts.scheme](parts.hostname, parts.port, timeout=wait_s)
        with closing(connection):
            deadline, text = time.monotonic() + wait_s, None if body is None else json.dumps(body)
            connection.request("POST" if text else "GET", prefix + path, text, headers)
            reply, data = connection.getresponse(), bytearray()
            if reply.status != 200:
                said = f": {shown(reply.read(1000).decode(errors='replace'))}" if text else ""
                hint = "; pass --api-key" if reply.status in (401, 403) else ""
                failure = NoSuchRoute if reply.status == 404 else HttpFailure
                raise failure(f"HTTP {reply.status}{hint or said}")
            while chunk := reply.read1(1 << 16):
                data += chunk
                if len(data) > LIMIT_MIB << 20 or time.monotonic() > deadline:
                    raise ValueError(f"its answer is over {LIMIT_MIB} MiB or {wait_s} s")
    except HttpFailure:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise HttpFailure(str(error)) from None
    return parse_json(bytes(data), f"{url}'s {path}")


def server_info(url: str, key: str | None) -> Info:
    try:
        try:
            info = ask(url, "/server_info", key)
        except NoSuchRoute:
            info = ask(url, f"/engine/{INFO_ROUTE}", key)
    except HttpFailure as error:
        raise ConfigError(
            f"cannot get /server_info from {url} ({error}). Give the server's own HTTP address. "
            f"A Dynamo worker must run the plugin, and its address has its {_SYSTEM_PORT_VARIABLE}."
        ) from None
    if not isinstance(info, dict) or "disaggregation_mode" not in info:
        raise ConfigError(f"{url} is not an SGLang server, nor SGLang's router. Give the servers.")
    return info


def servers_behind(urls: Sequence[str], key: str | None) -> list[str]:
    """A router or a frontend stands for its workers, and any other address for itself."""
    found = [each for url in urls for each in _workers(url, key) or _dynamo_workers(url) or [url]]
    if len(found) > MAX_SERVERS:
        raise ConfigError(f"{len(found):,} servers are over the limit of {MAX_SERVERS:,}")
    return list(dict.fromkeys(found))


def our_states(info: Info) -> list[dict[str, Any]]:
    """One for each DP rank; none for a server without the plugin."""
    states = info.get("internal_states")
    ours = (s.get(STATE_KEY) for s in states if isinstance(s, dict)) if type(states) is list else ()
    return [state for state in ours if isinstance(state, dict)]


def _dynamo_hosts(url: str) -> list[str] | None:
    """The host of each worker that a Dynamo frontend lists, or None if `url` is not one."""
    try:
        health = ask(url, "/health", None)
        if health["status"] != "healthy":  # a worker says "ready"
            return None
        addresses = {
            instance["instance_id"]: instance["transport"].get("tcp")
            for instance in health.get("instances", ())  # Dynamo 1.7 lists none
            if instance["endpoint"] == "generate"
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
    return [shown(address).rpartition(":")[0] for address in addresses.values() if address]


def _dynamo_workers(url: str) -> list[str]:
    if (hosts := _dynamo_hosts(url)) is None:
        return []
    if not hosts or len(set(hosts)) < len(hosts):
        problem = "several workers on one host" if hosts else "no worker's address"
        raise ConfigError(
            f"Dynamo's frontend at {url} lists {problem}. Name each worker as "
            f"HOST:PORT, with its {_SYSTEM_PORT_VARIABLE}: for verify with --server, and for check "
            "after --live."
        )
    text = os.environ.get(_SYSTEM_PORT_VARIABLE, _SYSTEM_PORT)
    port = whole_number(text, _SYSTEM_PORT_VARIABLE, 1, 65535)
    return [f"http://{host}:{port}" for host in sorted(hosts)]


def _workers(url: str, key: str | None) -> list[str]:
    try:
        # Told of DP ranks, the router lists a server once for each, as URL@RANK.
        return [shown(w["url"]).split("@")[0] for w in ask(url, "/workers", key)["workers"]]
    except (ValueError, TypeError, KeyError):
        return []
