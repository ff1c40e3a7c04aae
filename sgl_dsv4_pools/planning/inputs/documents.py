"""YAML as text values that know their line. Nothing in a file is built or run."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import decode_text, read_bytes

LIMIT_MIB = 1
MAX_VALUES = 100_000  # once aliases are written out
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


def read_yaml(path: Path) -> Node:
    text = decode_text(read_bytes(path, LIMIT_MIB), str(path))
    try:
        loader = yaml.compose_all(text.replace("\xa0", " "), _Loader)
        documents = [root for root in loader if root.tag != _TAG + "null"]
        if len(documents) != 1:
            raise ConfigError(f"{path} holds {len(documents)} YAML documents. Give it one.")
        return _Reader(path).read(documents[0], documents[0])
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, OverflowError, UnicodeError) as error:
        raise ConfigError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply, or has an alias that holds itself") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._left = path, MAX_VALUES

    def read(self, node: Any, key: Any) -> Node:
        place, self._left = f"{self._path}:{key.start_mark.line + 1}", self._left - 1
        if self._left < 0:
            raise ConfigError(
                f"{self._path} is over the limit of {MAX_VALUES:,} values, with its aliases "
                "written out. Is it the right file?"
            )
        if node.tag not in _PLAIN_TAGS:
            raise ConfigError(f"{place}: the tag {node.tag[:60]} is not plain data. Remove it.")
        if isinstance(node, yaml.ScalarNode):
            return Node(None if node.tag == _TAG + "null" else node.value, place)
        if isinstance(node, yaml.SequenceNode):
            return Node([self.read(item, item) for item in node.value], place)
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for name, value in node.value:
            read = self.read(value, name)
            if name.tag == _TAG + "merge":
                for source in reversed(read.value) if isinstance(read.value, list) else [read]:
                    merged |= source.items()
            elif isinstance(name, yaml.ScalarNode):
                own[name.value.strip()] = read
            else:
                raise ConfigError(f"{read.place}: a key must be plain text. Quote it.")
        return Node(merged | own, place)
