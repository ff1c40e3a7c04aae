"""Pasted command lines and SGLang's `--config` files. No word of them is expanded or run."""

import re
import shlex
from pathlib import Path

from sgl_dsv4_pools.config.sglang_settings import SETTINGS, SWITCH
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.planning.inputs.documents import Node, read_yaml
from sgl_dsv4_pools.planning.launch import Launch, Typed, setting_for

LIMIT_KIB = 64
_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Z_][A-Z0-9_]*)=(.*)", re.S)
_LAUNCHER = re.compile(r"sglang\.launch_server|dynamo\.sglang|serve")
_QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|(?<!\S)#.*""")
_INNER_COMMAND = re.compile(r"(?:sglang\.launch_server|dynamo\.sglang|sglang\s+serve)\s")
_SHELLS = 3
_BOOLEAN = re.compile(r"true|false|yes|no|on|off|y|n|0|1", re.I)


def read_command(text: str, place: str, role: str) -> Launch:
    words = split_words(text, place)
    for _ in range(_SHELLS):  # as in `srun bash -c "python -m sglang.launch_server ..."`
        inner = (split_words(w, place) if _INNER_COMMAND.search(w) else [w] for w in words)
        words = [word for some in inner for word in some]
    if len(words) == 1 and words[0].endswith((".yaml", ".yml")):
        words = ["--config", *words]
    # What precedes the launcher is another program's, such as docker's or srun's.
    start = next((at + 1 for at, word in enumerate(words) if _LAUNCHER.fullmatch(word)), 0)
    typed = [item for item in typed_words(words[:start], place) if not item.name.startswith("-")]
    if words[start - 1 : start] == ["serve"] and words[start:] and words[start][:1] != "-":
        words.insert(start, "--model-path")
    typed += typed_words(words[start:], place)
    if not typed:
        raise ConfigError(f"{place} holds no flag. Paste the server's command line, in quotes.")
    files = [item.text or "" for item in typed if item.name == "--config"]
    from_files = [item for name in files for item in typed_flags(read_yaml(Path(name)))]
    return Launch([*from_files, *typed], place, role)


def split_words(text: str, place: str) -> list[str]:
    if len(text) > LIMIT_KIB << 10:
        raise ConfigError(f"{place} is over the limit of {LIMIT_KIB} KiB")
    text = re.sub(r"(?m)\\[ \t]*\r?$", " ", text.lstrip("\ufeff").replace("\xa0", " "))
    # A shell starts a comment only at the start of a word; shlex would do so anywhere.
    text = _QUOTED_OR_COMMENT.sub(lambda match: match[0] * (match[0][0] != "#"), text)
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise ConfigError(f"{place}: {str(error).lower()}. Check its quotes.") from None
    if dashed := next((word for word in words if word[:1] in ("\u2013", "\u2014")), None):
        raise ConfigError(f"{place}: {dashed[:60]} starts with a typographic dash. Type -- there.")
    return words


def typed_words(words: list[str], place: str) -> list[Typed]:
    typed = []
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        name, equals, text = word.partition("=")
        if assignment := _ASSIGNMENT.fullmatch(word):
            typed.append(Typed(assignment[1], assignment[2], place))
        elif word.startswith("--") and equals:
            typed.append(Typed(name, text, place))
        elif word.startswith("--") and len(word) > 2:
            key = setting_for(word)
            is_switch = key is not None and SETTINGS[key].kind == SWITCH
            has_value = _BOOLEAN.fullmatch(following) if is_switch else following[:2] != "--"
            typed.append(Typed(word, following if has_value else None, place))
    return typed


def typed_flags(mapping: Node) -> list[Typed]:
    return _typed({f"--{name.lstrip('-')}": node for name, node in mapping.items().items()})


def typed_variables(mapping: Node) -> list[Typed]:
    return _typed(mapping.items())


def _typed(nodes: dict[str, Node]) -> list[Typed]:
    def text(node: Node) -> str:
        if isinstance(node.value, list):
            return ",".join(map(text, node.value))
        return node.value if isinstance(node.value, str) else "{...}"

    # Sorted, as srt-slurm passes them, so that the order of the keys changes nothing.
    named = sorted((name, node) for name, node in nodes.items() if node.value is not None)
    return [Typed(name, text(node), node.place) for name, node in named]
