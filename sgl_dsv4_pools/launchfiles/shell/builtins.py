"""The shell's own commands that set variables, and the few programs whose output can be known."""

import posixpath
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from sgl_dsv4_pools.launchfiles.command import Word
from sgl_dsv4_pools.launchfiles.shell.conditions import regex
from sgl_dsv4_pools.launchfiles.shell.expansion import MAX_ITEMS, Expander
from sgl_dsv4_pools.launchfiles.shell.programs import ASSIGNMENT
from sgl_dsv4_pools.launchfiles.shell.state import Items, Scope, Stream
from sgl_dsv4_pools.launchfiles.shell.syntax import parts, text
from sgl_dsv4_pools.launchfiles.unknown import MARK, is_known, unknown

if TYPE_CHECKING:
    from tree_sitter import Node

_NAME = re.compile(r"[A-Za-z_]\w*")
Hidden = dict[str, tuple[Items | None, bool]]  # what a function's locals hide, and if exported


def assign(node: "Node", expander: Expander) -> str:
    scope, place = expander.scope, expander.place(node)
    name, _, subscript = text(node.child_by_field_name("name")).partition("[")
    name = scope.target(name)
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
    run, read_before = expander.run, len(expander.run.blanks_read)
    word = expander.word(value) if value else Word("", place)
    if not word.text and run.blanks_read[read_before:]:
        run.blanks[name] = run.blanks_read[-1]
    else:
        run.blanks.pop(name, None)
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
            scope.references = {n: to for n, to in scope.references.items() if n != name}
            hidden.setdefault(name, (scope.values.get(name), name in scope.exported))
        name = scope.target(name)
        if "A" in options:
            scope.keyed.add(name)
        if keyword == "export" and "n" in options:
            scope.exported.discard(name)
        elif keyword == "export" or "x" in options:
            scope.exported.add(name)

    for child in parts(node):
        if "n" in options and keyword != "export" and not text(child).startswith("-"):
            name, _, target = expander.word(child).text.partition("=")
            if _NAME.fullmatch(target) and "g" not in options:
                scope.references = scope.references | {name: scope.target(target)}
            else:
                expander.warn(text(node), expander.place(node))
            continue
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


def run_builtin(words: list[Word], expander: Expander) -> bool:
    """False if it is none of those that change the shell's state."""
    scope, (name, *rest), place = expander.scope, [word.text for word in words], words[0].place
    if name == "unset":
        for operand in (word for word in rest if not word.startswith("-")):
            _unset(operand, "-n" in rest, expander, place)
    elif name == "printf" and rest[:1] == ["-v"] and rest[2:]:
        said = output([words[0], *words[3:]], None, scope)
        scope.set(rest[1], Word(unknown(f"${rest[1]}") if said is None else said, place))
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
        case "grep", ["-v" | "-vE" | "-Ev" as option, pattern, *paths] if len(paths) < 2:
            file = scope.mounts.read(paths[0]) if paths else stdin
            is_plain = option != "-v" or not re.search(r"[(|+?{]", pattern)
            if file and is_known(file.text) and is_plain and (unwanted := regex(pattern)):
                return "".join(f"{s}\n" for s in file.text.splitlines() if not unwanted.search(s))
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


def read(words: list[Word], stdin: Stream | None, scope: Scope) -> bool | None:
    """`read` and `mapfile`. False at the end of the input, and None if that is not known."""
    is_read, options, names = words[0].text == "read", dict[str, str](), []
    texts = (word.text for word in words[1:])
    for word in texts:
        if option := re.fullmatch(r"-([arest]*)(.?)(.*)", word, re.S):
            options |= dict.fromkeys(option[1], "")
            if option[2]:
                options[option[2]] = option[3] or next(texts, "")
        elif _NAME.fullmatch(word):
            names.append(scope.target(word))
    names = names or ["REPLY" if is_read else "MAPFILE"]
    end = options.get("d", "\n")[:1] if is_read else ""
    line, is_whole = stdin.take(end or "\0") if stdin else (None, False)
    if line is None or MARK.fullmatch(line.text.strip()):
        scope.values |= {name: {"0": Word(unknown(f"${name}"), words[0].place)} for name in names}
        return True if stdin and stdin.rest.text else None
    separator = (scope.items("IFS") or {}).get("0")
    blank = separator.text[:1] or None if separator else None
    for at, name in enumerate(names):
        if not is_read:
            items = line.text.splitlines()
        elif "a" in options:
            items = line.text.split(blank)
        else:
            items = line.text.strip().split(blank, len(names) - 1)[at : at + 1] or [""]
        scope.values[name] = {str(n): Word(item, line.place) for n, item in enumerate(items)}
    return is_whole or not is_read


def _unset(operand: str, is_reference: bool, expander: Expander, place: str) -> None:
    scope, (name, _, subscript) = expander.scope, operand.partition("[")
    if is_reference:
        scope.references = {n: to for n, to in scope.references.items() if n != name}
    name = scope.target(name)
    key = "" if subscript in ("", "@]", "*]") else expander.key(name, subscript[:-1], place)
    if not is_known(name + key):
        expander.warn(f"unset {operand}", place)
    elif key:
        items = scope.values.get(name, {})
        key = next(reversed(items), "") if key == "-1" else key
        scope.values[name] = {other: word for other, word in items.items() if other != key}
    else:
        scope.values[name] = {}
        scope.exported.discard(name)
