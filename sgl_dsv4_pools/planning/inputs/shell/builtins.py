"""The shell's own commands that set variables, and the few programs whose output can be known."""

import posixpath
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from sgl_dsv4_pools.planning.inputs.command import Word
from sgl_dsv4_pools.planning.inputs.shell.expansion import MAX_ITEMS, Expander
from sgl_dsv4_pools.planning.inputs.shell.programs import ASSIGNMENT
from sgl_dsv4_pools.planning.inputs.shell.state import Items, Scope
from sgl_dsv4_pools.planning.inputs.shell.syntax import parts, text
from sgl_dsv4_pools.planning.inputs.unknown import MARK, is_known, unknown

if TYPE_CHECKING:
    from tree_sitter import Node

Hidden = dict[str, tuple[Items | None, bool]]  # what a function's locals hide, and if exported


def assign(node: "Node", expander: Expander) -> str:
    scope, place = expander.scope, expander.place(node)
    name, _, subscript = text(node.child_by_field_name("name")).partition("[")
    value, appends = node.child_by_field_name("value"), node.children[1].type == "+="
    if value is not None and value.type == "array":
        items = dict(scope.values.get(name, {})) if appends else {}
        for word in expander.words(parts(value)):
            if keyed := re.fullmatch(r"\[([^]]+)\]=(.*)", word.text, re.S):
                items[keyed[1]] = Word(keyed[2], word.place)
            else:
                last = next(reversed(items), "")
                items[str(int(last) + 1 if last.isdecimal() else len(items))] = word
        scope.values[name] = items
        return name
    key = expander.key(name, subscript[:-1], place) if subscript else "0"
    word = expander.word(value) if value else Word("", place)
    if appends and (old := (scope.items(name) or {}).get(key)):
        word = Word(old.text + word.text, word.place)
    # A value that only the launch knows goes by the name under which --env can supply it.
    if MARK.fullmatch(word.text) and value and re.match(r'"?(\$\((?!\()|`)', text(value)):
        supplied = scope.mounts.reading.supplied.get(name)
        word = Word(unknown(f"${name}"), place) if supplied is None else Word(supplied, "--env")
    scope.set(name, word, key)
    return name


def declare(node: "Node", expander: Expander, hidden: Hidden | None) -> None:
    """`export`, `local`, `declare` and `readonly`."""
    scope, keyword, options = expander.scope, text(node.children[0]), ""

    def begin(name: str) -> None:
        is_local = keyword in ("local", "declare", "typeset") and "g" not in options
        if is_local and hidden is not None:
            hidden.setdefault(name, (scope.values.get(name), name in scope.exported))
        if "A" in options:
            scope.keyed.add(name)
        if keyword == "export" and "n" in options:
            scope.exported.discard(name)
        elif keyword == "export" or "x" in options:
            scope.exported.add(name)

    for child in parts(node):
        if child.type == "variable_assignment":
            begin(text(child.child_by_field_name("name")).partition("[")[0])
            assign(child, expander)
            continue
        for word in expander.words([child]):
            if word.text.startswith("-"):
                options += word.text
            elif assignment := ASSIGNMENT.fullmatch(word.text):
                begin(assignment[1])
                scope.set(assignment[1], Word(assignment[2], word.place))
            else:
                begin(word.text)
                if keyword == "local" or "a" in options.lower():
                    scope.values[word.text] = {}
                elif scope.items(word.text) is None and not is_known(word.text):
                    scope.set(word.text, word)


def restore(scope: Scope, hidden: Hidden) -> None:
    for name, (items, is_exported) in hidden.items():
        scope.values.pop(name, None)
        scope.values |= {} if items is None else {name: items}
        (scope.exported.add if is_exported else scope.exported.discard)(name)


def run_builtin(words: list[Word], stdin: Word | None, expander: Expander) -> bool:
    """False if it is none of those that change the shell's state."""
    scope, (name, *rest), place = expander.scope, [word.text for word in words], words[0].place
    names = [text for text in rest if re.fullmatch(r"[A-Za-z_]\w*", text)]
    if name == "unset":
        scope.values |= {variable: {} for variable in names}
        scope.exported.difference_update(names)
    elif name == "set" and "--" in rest:
        scope.arguments = words[rest.index("--") + 2 :]
    elif name == "set":
        for option, following in zip(rest, [*rest[1:], ""], strict=False):
            if re.fullmatch(r"[-+]\w*a\w*", option) or following == "allexport":
                scope.exports_all = option[0] == "-"
    elif name == "shift":
        count = int(rest[0]) if rest and rest[0].isdecimal() else 1
        scope.arguments = scope.arguments and scope.arguments[count:]
    elif name in ("cd", "pushd") and rest:
        scope.mounts = replace(scope.mounts, folder=scope.mounts.absolute(rest[-1]))
    elif name == "let":
        for expression in rest:
            expander.number(expression, place)
    elif name in ("read", "mapfile", "readarray"):
        _read(words, names, stdin, scope)
    else:
        return False
    return True


def output(words: list[Word], stdin: Word | None, scope: Scope) -> str | None:
    name, *rest = (word.text for word in words)
    operands = [text for text in rest if not text.startswith("-")]
    match posixpath.basename(name), rest:
        case ("echo", ["-n" | "-e", *said]) | ("echo", said):
            return " ".join(said) + "\n"
        case "printf", [form, *values] if re.fullmatch(r"(%[sqd]|[^%])*", form):
            count, form = max(form.count("%"), 1), re.sub("%[qd]", "%s", form).replace(r"\n", "\n")
            rows = (values[at : at + count] + [""] * count for at in range(0, len(values), count))
            return "".join(form % tuple(row[: form.count("%")]) for row in rows) or form
        case ("cat", []) | ("tee", _):
            return stdin and stdin.text
        case "cat", [path]:
            file = scope.mounts.read(path)
            return file and file.text
        case "pwd", _:
            return scope.mounts.folder
        case "dirname", [*_, path]:
            return posixpath.dirname(path) or "." if is_known(path) else None
        case "basename", [path]:
            return posixpath.basename(path) if is_known(path) else None
        case "realpath" | "readlink", [*_, path]:
            return scope.mounts.absolute(path)
        case "seq", [_, *_] if all(re.fullmatch(r"\d{1,9}", text) for text in rest):
            first, step, last = [1, 1, *map(int, operands)][-3:]
            first, step = (step, 1) if len(operands) == 2 else (first, step or 1)
            return "\n".join(map(str, range(first, last + 1, step)[:MAX_ITEMS]))
    return None


def _read(words: list[Word], names: list[str], stdin: Word | None, scope: Scope) -> None:
    options = "".join(word.text for word in words if word.text.startswith("-"))
    separator = (scope.items("IFS") or {}).get("0")
    line = stdin.text if stdin and "d" in options else stdin and stdin.text.partition("\n")[0]
    for at, name in enumerate(names):
        if stdin is None or line is None or not is_known(line):
            scope.values[name] = {"0": Word(unknown(f"${name}"), words[0].place)}
            continue
        blank = separator.text[:1] or None if separator else None
        if words[0].text != "read":
            items = stdin.text.splitlines()
        elif "a" in options:
            items = line.split(blank)
        else:
            items = line.strip().split(blank, len(names) - 1)[at : at + 1]
        scope.values[name] = {str(n): Word(item, stdin.place) for n, item in enumerate(items)}
