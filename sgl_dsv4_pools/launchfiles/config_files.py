"""SGLang's `--config` files, and Dynamo's with a section for each role, as flags."""

import json
from collections.abc import Iterator
from dataclasses import replace

from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import DYNAMO, Command, Word
from sgl_dsv4_pools.launchfiles.documents import Node, read_document
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.launch import ROLES, Typed, setting_for
from sgl_dsv4_pools.launchfiles.mounts import Mounts
from sgl_dsv4_pools.launchfiles.parsers import dynamo_parser, sglang_parser
from sgl_dsv4_pools.launchfiles.runtime import runtime_of
from sgl_dsv4_pools.launchfiles.unknown import how_to_supply, is_known, shown

CONFIG, SECTIONS, SECTION = "--config", "--disagg-config", "--disagg-config-key"


def is_config(document: Node) -> bool:
    keys = document.value if isinstance(document.value, dict) else ()
    return any(setting_for(f"--{key.lstrip('-')}") for key in keys)


def has_sections(document: Node) -> bool:
    sections = document.items().values()
    return all(isinstance(s.value, dict) for s in sections) and any(map(is_config, sections))


def read_config(document: Node, release: str | None) -> Command:
    flags = _flags(document, release or FULL_RELEASE)
    return Command(tuple(flags), document.place, is_whole=False)


def read_sections(document: Node, release: str | None) -> Iterator[Command]:
    for key, section in document.items().items():
        command = replace(read_config(section, release), launcher=DYNAMO, name=key)
        named = next((role for role in ROLES if role in key.lower()), None)
        is_stated = command.last("--disaggregation-mode") is not None
        yield dynamo_mode(replace(command, stated_role=None if is_stated else named))


def with_config(command: Command, mounts: Mounts) -> Command:
    """With the file that it names in front of its own flags, which therefore win."""
    name, key = None, None
    if command.launcher == DYNAMO:
        name, key = (dynamo_option(command, flag) for flag in (SECTIONS, SECTION))
        if (name is None) != (key is None):
            raise ConfigError(f"{command.place}: {SECTIONS} and {SECTION} go together. Give both.")
    named = [item for item in command.typed if item.words[:1] == (CONFIG,) and item.text]
    if name is None and named:
        name = Word(named[0].text or "", named[0].place)
    if name is None:
        return command
    file = mounts.read(name.text) if key is None or is_known(key.text) else None
    if file is None:
        hidden = name.text + (key.text if key else "")
        fix = "Check it beside this file, in its ConfigMap or where it is mounted from."
        message = (
            f"the config file {shown(name.text)} was not read, so its settings are not checked. "
            + (fix if is_known(hidden) else how_to_supply(hidden))
        )
        remarks = (*command.remarks, Finding("warning", name.place, message))
        return replace(command, remarks=remarks, has_unseen_file=True, is_whole=False)
    document = read_document(file)
    if key and key.text not in document.items():
        raise ConfigError(
            f"{key.place}: {name.text} has no section {key.text[:40]!r}. "
            f"Choose from {', '.join(document.items())[:200]}."
        )
    release = runtime_of(command, mounts.reading.release).release
    flags = _flags(document.get(key.text) if key else document, release)
    return replace(command, typed=(*flags, *command.typed))


def dynamo_mode(command: Command) -> Command:
    """Dynamo has two more words for a server with no peer."""

    def renamed(item: Typed) -> Typed:
        if setting_for(item.name) == "--disaggregation-mode" and item.text in ("agg", "pd"):
            return item._replace(text="null", words=(item.name, "null"))
        return item

    return replace(command, typed=tuple(map(renamed, command.typed)))


def setting_text(node: Node) -> str:
    if isinstance(node.value, list):
        return ",".join(map(setting_text, node.value))
    return node.value if isinstance(node.value, str) else "{...}"


def value_words(node: Node) -> tuple[str, ...]:
    try:
        data = node.data
    except ValueError:
        raise ConfigError(f"{node.place}: this number cannot be read. Quote it.") from None
    if isinstance(data, dict):
        return (json.dumps(data),)
    return tuple(map(str, data if isinstance(data, list) else [data]))


def _flags(mapping: Node, release: str) -> Iterator[Typed]:
    parser = sglang_parser(release)
    for key, node in mapping.items().items():
        flag, values, dest = f"--{key}", value_words(node), key.replace("-", "_")
        words = (flag, *values) if values else ()
        if node.tag == "bool" and dest in parser.config_switches:
            words = (flag,) if node.data else ()
        elif node.tag == "bool":
            words = (flag, values[0].lower())
        name = f"--{key.lstrip('-')}" if node.value not in (None, []) else ""
        text = setting_text(node) if name else None
        if not words and dest in parser.config_refuses:
            words = (flag,)
        yield Typed(name, text, node.place, words, is_from_config=True)


def dynamo_option(command: Command, flag: str) -> Word | None:
    variable = f"DYN_SGL_{flag[2:].upper().replace('-', '_')}"
    for item in reversed(command.typed):
        name = item.name.replace("_", "-")
        is_flag = name.startswith("--") and dynamo_parser().matches(name) == [flag]
        if item.text and (is_flag or item.name == variable):
            return Word(item.text, item.place)
    return None
