"""YAML as text values that know their line. Nothing in a file is built or run."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import decode_text, read_bytes
from sgl_dsv4_pools.launchfiles.command import Word

LIMIT_MIB = 4
MAX_VALUES = 100_000  # once aliases are written out
STDIN = "-"
RESET, OVERRIDE = "!reset", "!override"  # Compose's tags
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _TAG + name
    for name in ("null", "bool", "int", "float", "str", "timestamp", "value", "seq", "map")
}


if yaml.__with_libyaml__:

    class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
        """libyaml's quick scanner, but not its composer, which deep nesting would crash."""

        def __init__(self, text: str) -> None:
            yaml.CSafeLoader.__init__(self, text)
            yaml.composer.Composer.__init__(self)
else:
    _Loader = yaml.SafeLoader  # type: ignore[misc]


class Node(NamedTuple):
    value: Any  # None, a str, a list of nodes, or a dict of them by str
    place: str  # file:line; for a mapping's value, the line of its key
    tag: str = ""  # what YAML takes it for: "bool", "int", "str" and so on
    offset: int = -1  # of its text in the file, which an alias shares with its anchor

    def get(self, *keys: str) -> "Node":
        """A missing key gives a null at its parent's place."""
        node = self
        for key in keys:
            node = node.items().get(key, Node(None, node.place))
        return node

    def items(self) -> dict[str, "Node"]:
        if self.value is not None and not isinstance(self.value, dict):
            raise ConfigError(f"{self.place}: expected `name: value` lines here")
        return self.value or {}

    def listed(self) -> list["Node"]:
        if self.value is not None and not isinstance(self.value, list):
            raise ConfigError(f"{self.place}: expected a list here")
        return self.value or []

    def one_or_more(self) -> list["Node"]:
        return self.listed() if self.value is None or isinstance(self.value, list) else [self]

    @property
    def text(self) -> str:
        if isinstance(self.value, list | dict):
            raise ConfigError(f"{self.place}: expected one value here. Quote it.")
        return self.value or ""

    @property
    def word(self) -> Word:
        return Word(self.text, self.place)

    @property
    def data(self) -> Any:
        """As a YAML library would give it."""
        if isinstance(self.value, dict):
            return {key: node.data for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.data for node in self.value]
        return yaml.safe_load(self.value) if self.tag in ("bool", "int", "float") else self.value


def merged(base: Node | None, override: Node) -> Node:
    """A null stays as one, which every reader takes for an absent key."""
    if base is None or not (isinstance(base.value, dict) and isinstance(override.value, dict)):
        return override
    changed = {key: merged(base.value.get(key), node) for key, node in override.value.items()}
    return Node(base.value | changed, base.place)


def read_text(path: Path) -> Word:
    name = "stdin" if str(path) == STDIN else str(path)
    data = read_bytes(Path("/dev/stdin") if str(path) == STDIN else path, LIMIT_MIB)
    return Word(re.sub(r"\r\n?", "\n", decode_text(data, name)).replace("\xa0", " "), f"{name}:1")


def file_name(file: Word) -> str:
    return file.place.removesuffix(":1")


def read_document(file: Word) -> Node:
    documents = read_documents(file)
    if len(documents) != 1:
        raise ConfigError(f"{file_name(file)} holds {len(documents)} YAML documents. Give it one.")
    return documents[0]


def read_documents(file: Word) -> list[Node]:
    name = file_name(file)
    try:
        return list(_YamlReader(file).documents())
    except yaml.MarkedYAMLError as error:
        row = error.problem_mark.line if error.problem_mark else 0
        line = "".join(file.text.split("\n")[row : row + 1])
        has_tab = line.lstrip(" ").startswith("\t")
        fix = ". Indent with spaces, not tabs" if has_tab else _hint(file)
        cause = f"not valid YAML: {error.problem}, in {line[:40]!r}{fix}"
        raise ConfigError(f"{file.place_of_line(row)}: {cause}") from None
    except (yaml.YAMLError, OverflowError, UnicodeError) as error:
        raise ConfigError(f"{name} is not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ConfigError(f"{name} nests too deeply, or has an alias that holds itself") from None


def _hint(file: Word) -> str:
    if "{{" in file.text:
        return ". For a chart, run: helm template CHART | dsv4-pools check -"
    return ""


class _YamlReader:
    def __init__(self, file: Word) -> None:
        self._file, self._left, self._is_compose = file, MAX_VALUES, False

    def documents(self) -> Iterator[Node]:
        for root in yaml.compose_all(self._file.text, _Loader):
            keys = [key.value for key, _ in root.value] if root.tag == _TAG + "map" else []
            self._is_compose = "services" in keys or "include" in keys
            if root.tag != _TAG + "null":
                yield self._read(root, root)

    def _read(self, node: yaml.Node, key: yaml.Node) -> Node:
        place, self._left = self._file.place_of_line(key.start_mark.line), self._left - 1
        if self._left < 0:
            raise ConfigError(
                f"{file_name(self._file)} is over the limit of {MAX_VALUES:,} values, with its "
                "aliases written out. Is it the right file?"
            )
        offset = node.start_mark.index
        own_tag = node.tag if self._is_compose and node.tag in (RESET, OVERRIDE) else ""
        if own_tag == RESET:
            return Node(None, place, RESET)
        if not own_tag and node.tag not in _PLAIN_TAGS:
            raise ConfigError(f"{place}: the tag {node.tag[:60]} is not plain data. Remove it.")
        if isinstance(node, yaml.ScalarNode):
            if node.style in ("|", ">"):
                place = self._file.place_of_line(node.start_mark.line + 1)
            tag = node.tag.removeprefix(_TAG)
            return Node(None if tag == "null" else node.value, place, tag, offset)
        if isinstance(node, yaml.SequenceNode):
            return Node([self._read(item, item) for item in node.value], place, own_tag, offset)
        inherited: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for name, value in node.value:
            read = self._read(value, name)
            if name.tag == _TAG + "merge":
                for source in reversed(read.one_or_more()):
                    inherited |= source.items()
            elif isinstance(name, yaml.ScalarNode):
                own[name.value.strip()] = read
            else:
                raise ConfigError(
                    f"{read.place}: a key must be plain text. Quote it{_hint(self._file) or '.'}"
                )
        return Node(inherited | own, place, own_tag, offset)
