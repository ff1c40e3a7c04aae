"""One way through a script, statement by statement."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.launchfiles.command import Word
from sgl_dsv4_pools.launchfiles.findings import Finding
from sgl_dsv4_pools.launchfiles.shell import builtins, conditions, programs, xargs
from sgl_dsv4_pools.launchfiles.shell.expansion import MAX_ITEMS, Expander
from sgl_dsv4_pools.launchfiles.shell.launches import Launches
from sgl_dsv4_pools.launchfiles.shell.state import Run, Scope, Stream
from sgl_dsv4_pools.launchfiles.shell.syntax import descendants, parse, parts, text
from sgl_dsv4_pools.launchfiles.unknown import is_known, shown, unknown

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_STEPS, MAX_DEPTH = 20_000, 16
# A loop gets only a part of the steps, so that what follows it is read too.
_LOOP_STEPS, _ENDLESS_LOOP_STEPS = 10_000, 2_000
Status = bool | None  # whether it succeeded; None if only the real launch could tell
_SUPPLY = "Supply its variables with --env NAME=VALUE, and its arguments with --env @=..."
_JUMPS = ("exit", "return", "break", "continue")
_READS = ("read", "mapfile", "readarray")
_READER = re.compile(rf"\b({'|'.join(_READS)}|xargs)\b")
_CHANGES = {"variable_assignment", "declaration_command", "unset_command", "heredoc_redirect"}


class _Jump(Exception):
    def __init__(self, kind: str, status: Status) -> None:
        self.kind, self.status = kind, status
        self.is_explained = False


class Shell:
    def __init__(
        self, scope: Scope, run: Run, launches: Launches, script: Word, depth: int = 0
    ) -> None:
        if depth > MAX_DEPTH:
            raise ConfigError(f"{script.place}: calls nest over the limit of {MAX_DEPTH}")
        self.scope, self.run, self.launches, self.script = scope, run, launches, script
        self.depth, self.expander = depth, Expander(scope, run, script, self._output_of)
        self.printed: list[str | None] = []
        self.hidden: builtins.Hidden | None = None  # set inside a function
        self.may_ask = True
        self.stdin: Stream | None = None

    @property
    def unread(self) -> Word | None:
        return self.stdin.rest if self.stdin else None

    def run_script(self) -> Status:
        return self._until(("exit", "return"), parts(parse(self.script)))

    def run_words(self, words: list[Word], own: dict[str, Word]) -> Status:
        """`own` are the variables written in front of it."""
        name, place = words[0]
        if name in _JUMPS:
            code = words[1].text if words[1:] else "0"
            raise _Jump(name, code == "0" if is_known(code) else None)
        if name in ("true", ":", "false", "getopts"):
            return name in ("true", ":")
        if name in ("test", "["):
            texts = [word.text for word in (words[1:-1] if name == "[" else words[1:])]
            return conditions.holds(texts, self.expander, place, self.may_ask)
        if name in (*self.scope.functions, "source", ".", "eval", *_READS):
            hidden = {n: (self.scope.values.get(n), n in self.scope.exported) for n in own}
            self.scope.values |= {variable: {"0": word} for variable, word in own.items()}
            self.scope.exported.update(own)
            try:
                return self._in_this_shell(words)
            finally:
                builtins.restore(self.scope, hidden)
        if builtins.run_builtin(words, self.expander):
            return True
        names = list(map(programs.program, words))
        if "xargs" in names and names[0] not in programs.BYSTANDERS:
            at, shell = names.index("xargs"), self._inner(self.scope.copy(), self.script)
            shell.stdin = None
            for command in xargs.commands(words[at:], self.unread):
                shell.run_words([*words[:at], *command], own)
            return None
        self.printed.append(builtins.output(words, self.unread, self.scope))
        if names[0] == "tee" and self.unread and words[1:]:
            self.scope.mounts.texts[self.scope.mounts.absolute(words[-1].text)] = self.unread
        self.scope.mounts = programs.after_install(words, self.scope.mounts)
        if names[0] not in programs.BYSTANDERS:
            self._external(words, self.scope.environment() | own)
        return None

    def _external(self, words: list[Word], variables: dict[str, Word]) -> None:
        if self.launches.add(words, variables, self.scope):
            return
        inner = programs.find_shell(words, self.scope.mounts)
        if inner is None and self.stdin and programs.program(words[0]) == "ssh":
            inner = programs.InnerShell(words, None, None, [])
        if inner is None:
            if not self.launches.is_pasted and (finding := programs.unknown_launcher(words)):
                self.run.remarks.append(finding)
            return
        variables, mounts = programs.through(
            inner.before, variables, self.scope.mounts, self.run.remarks
        )
        script = mounts.read(inner.file.text) if inner.file else inner.script or self.unread
        if script:
            scope = replace(Scope.of(mounts, variables), arguments=inner.arguments)
            Shell(scope, self.run, self.launches, script, self.depth + 1).run_script()
        elif inner.file:
            self._unseen(inner.file)

    def _in_this_shell(self, words: list[Word]) -> Status:
        (name, place), rest = words[0], words[1:]
        if name in self.scope.functions:
            body, script = self.scope.functions[name]
            shell, outer = self._inner(self.scope, script), self.scope.arguments
            references, shell.hidden, self.scope.arguments = self.scope.references, {}, rest
            try:
                return shell._until(("return",), [body])
            finally:
                self.scope.arguments, self.scope.references = outer, references
                builtins.restore(self.scope, shell.hidden)
        if name in _READS:
            return builtins.read(words, self.stdin, self.scope)
        file = Word(" ".join(word.text for word in rest), place)
        if name != "eval" and rest:
            if not (found := self.scope.mounts.read(rest[0].text)):
                self._unseen(rest[0])
                return None
            file = found
        return self._inner(self.scope, file)._until(("return",), parts(parse(file)))

    def _unseen(self, file: Word) -> None:
        is_setup = file.text.endswith(("activate", "conda.sh", "bashrc", "profile"))
        message = (
            f"{shown(file.text)} was not found, so what it sets or starts is not checked. "
            "Put it beside this file, or supply its variables with --env NAME=VALUE."
        )
        self.run.remarks.append(Finding("note" if is_setup else "warning", file.place, message))

    def _inner(self, scope: Scope, script: Word) -> "Shell":
        shell = Shell(scope, self.run, self.launches, script, self.depth + 1)
        shell.printed, shell.may_ask, shell.stdin = self.printed, self.may_ask, self.stdin
        return shell

    def _output_of(self, node: "Node") -> str | None:
        shell = self._inner(self.scope.copy(), self.script)
        shell.printed = []
        shell._until(_JUMPS, parts(node))
        is_read = None not in shell.printed and not text(node).startswith("$(<")
        return "".join(filter(None, shell.printed)) if is_read else None

    def _until(self, jumps: Sequence[str], nodes: Sequence["Node"]) -> Status:
        try:
            return self._all(nodes)
        except _Jump as jump:
            if jump.kind not in jumps and self.depth:
                raise
            return jump.status

    def _all(self, nodes: Sequence["Node"]) -> Status:
        status: Status = True
        for node in nodes:
            self.run.steps += 1
            if self.run.steps > MAX_STEPS:
                place = self.expander.place(node)
                raise ConfigError(f"{place}: the script runs over the limit of {MAX_STEPS:,} steps")
            if node.next_sibling and node.next_sibling.type == "&":
                status = self._apart([node])
            else:
                status = self._statement(node)
        return status

    def _apart(self, nodes: Sequence["Node"]) -> Status:
        """In a subshell."""
        shell, status = self._inner(self.scope.copy(), self.script), None
        try:
            for node in nodes:
                status = shell._statement(node)
        except _Jump as jump:
            return jump.status
        return status

    def _statement(self, node: "Node", more: Sequence["Node"] = ()) -> Status:
        """`more` are arguments that the tree gave to a redirection."""
        children, place = parts(node), self.expander.place(node)
        match node.type:
            case "command" | "unset_command":
                return self._command(node, more)
            case "variable_assignment":
                builtins.assign(node, self.expander)
            case "declaration_command":
                builtins.declare(node, self.expander, self.hidden)
            case "function_definition":
                self.scope.functions[text(children[0])] = children[1], self.script
            case "redirected_statement":
                return self._redirected(node)
            case "list":
                with self._explaining_exit(node):
                    return self._list(node, more)
            case "pipeline":
                return self._pipeline(children)
            case "subshell":
                return self._apart(children)
            case "negated_command":
                status = self._all(children)
                return None if status is None else not status
            case "test_command" | "compound_statement" if text(node).startswith("(("):
                value = self.expander.number(text(node)[2:-2], place)
                if not is_known(value):
                    return self.run.holds(unknown(text(node)), place) if self.may_ask else None
                return value != "0"
            case "test_command":
                words = list(conditions.test_words(node, self.expander))
                return conditions.holds(words, self.expander, place, self.may_ask)
            case "if_statement":
                with self._explaining_exit(node):
                    return self._if(node)
            case "case_statement":
                with self._explaining_exit(node):
                    return self._case(children)
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self._loop(node, children[-1])
            case _:
                return self._all(children)
        return True

    @contextmanager
    def _explaining_exit(self, branch: "Node") -> Iterator[None]:
        """Notes why the script gives up, if it does so in `branch` without starting a server."""
        run, read_before, started = self.run, len(self.run.blanks_read), len(self.launches.found)
        try:
            yield
        except _Jump as jump:
            if jump.kind == "exit" and not jump.is_explained:
                jump.is_explained, place = True, self.expander.place(branch)
                if len(self.launches.found) == started:
                    run.required |= dict.fromkeys(run.blanks_read[read_before:], place)
                    if jump.status is False or not started:
                        line = shown(text(branch).partition("\n")[0])[:80]
                        message = f"the script exits at `{line}`, so the rest is not checked."
                        run.stop = Finding("warning", place, f"{message} {_SUPPLY}")
            raise

    def _command(self, node: "Node", more: Sequence["Node"]) -> Status:
        children = [child for child in parts(node) if not child.type.endswith("_redirect")]
        leading = list(takewhile(lambda child: child.type == "variable_assignment", children))
        if node.type == "unset_command":  # the tree splits its `A[0]` in two
            words = self.expander.operand_words(text(node), self.expander.place(node))
        else:
            words = self.expander.words([*children[len(leading) :], *more])
        ahead = replace(self.expander, scope=self.scope.copy()) if words and leading else None
        names = [builtins.assign(child, ahead or self.expander) for child in leading]
        if not words:
            return True
        values = (ahead or self.expander).scope.values
        own = {name: values[name]["0"] for name in names if "0" in values[name]}
        outer, self.stdin = self.stdin, self._input(parts(node), node)
        try:
            return self.run_words(words, own)
        finally:
            self.stdin = outer

    def _input(self, redirects: Sequence["Node"], reader: "Node | None") -> Stream | None:
        for redirect in redirects:
            inner = {child.type: child for child in redirect.children}
            if redirect.type == "herestring_redirect":
                line = self.expander.word(parts(redirect)[-1])
                return Stream(Word(line.text + "\n", line.place))
            if body := inner.get("heredoc_body"):
                is_literal = text(inner["heredoc_start"])[0] in "'\"\\"
                content = text(body) if is_literal else self.expander.word(body).text
                indent = " " * body.start_point[1] if "<<" in inner else ""
                return Stream(Word(indent + content, self.expander.place(body)))
            # Other programs' input may be large, and is no part of a launch.
            if redirect.type == "file_redirect" and "<" in inner and _READER.search(text(reader)):
                source = redirect.children_by_field_name("destination")[0]
                if source.type != "process_substitution":
                    file = self.scope.mounts.read(self.expander.word(source).text)
                    return Stream(file) if file else None
                said = self._output_of(source)
                return None if said is None else Stream(Word(said, self.expander.place(source)))
        return self.stdin

    def _redirected(self, node: "Node") -> Status:
        body, redirects = node.child_by_field_name("body"), node.children_by_field_name("redirect")
        redirects += [child for child in parts(node) if child.type == "herestring_redirect"]
        # The rest of a here-document's first line hangs under it.
        following = [child for redirect in redirects for child in parts(redirect)]
        files = [n for n in (*redirects, *following) if n.type == "file_redirect"]
        more = [n for file in files for n in file.children_by_field_name("destination")[1:]]
        outer, self.stdin = self.stdin, self._input(redirects, body)
        start, stdin = len(self.printed), self.unread
        try:
            status = self._statement(body, more) if body else True
            for piped in (child for child in following if child.type == "pipeline"):
                self._pipeline(parts(piped))
        finally:
            self.stdin = outer
        for file in files:
            if text(file).startswith((">", "1>", "&>")):
                said, self.printed[start:] = self.printed[start:], []
                self._write(file, said, stdin.place if stdin else self.expander.place(node))
        return status

    def _write(self, redirect: "Node", said: list[str | None], place: str) -> None:
        target, mounts = redirect.child_by_field_name("destination"), self.scope.mounts
        if target and said and None not in said:
            path = mounts.absolute(self.expander.word(target).text)
            old = mounts.texts.get(path) if ">>" in text(redirect) else None
            start, place = old or Word("", place)
            mounts.texts[path] = Word(start + "".join(filter(None, said)), place)

    def _pipeline(self, stages: Sequence["Node"]) -> Status:
        outer, start = self.stdin, len(self.printed)
        for stage in stages:
            said, self.printed[start:] = self.printed[start:], []
            if said:
                piped = Word("".join(filter(None, said)), self.expander.place(stage))
                self.stdin = None if None in said else Stream(piped)
            self._apart([stage])
        self.stdin = outer
        return None

    def _list(self, node: "Node", more: Sequence["Node"]) -> Status:
        """A program is taken to succeed."""
        left, right = parts(node)[0], parts(node)[-1]
        is_and = any(child.type == "&&" for child in node.children)
        is_idle = self._is_idle(right)
        status = self._condition([left], may_ask=not is_idle)
        if status is None and (is_idle or not is_and):
            return None
        if status is not None and status != is_and:
            return status
        last = self._statement(right, more)
        return None if status is None and last else last

    def _if(self, node: "Node") -> Status:
        """Also an `elif` clause."""
        then = next(child.start_byte for child in node.children if child.type == "then")
        clauses = [child for child in parts(node) if child.type.endswith("_clause")]
        may_ask = not all(self._is_idle(c) for c in parts(node) if c.start_byte > then)
        for clause in (node, *clauses):
            then = next((c.start_byte for c in clause.children if c.type == "then"), -1)
            own = [child for child in parts(clause) if child not in clauses]
            test = [child for child in own if child.start_byte < then]
            status = self._condition(test, may_ask)
            if status is None and not may_ask:
                return None
            if status is None:
                status = self.run.holds(unknown(f"`{text(test[-1])}`"), self.expander.place(clause))
            if status:
                return self._all(own[len(test) :])
        return True

    def _case(self, children: list["Node"]) -> Status:
        subject, *items = children
        value, place = self.expander.word(subject)
        may_have_matched = False
        for item in items:
            patterns = item.children_by_field_name("value")
            body = [child for child in parts(item) if child not in patterns]
            may_ask = not all(map(self._is_idle, body))
            for pattern in patterns:
                wanted = self.expander.word(pattern).text
                is_match = conditions.matches(value, wanted, self.expander, place, may_ask)
                if is_match and may_have_matched and not may_ask:
                    return None  # it only refuses other values, and this one may be good
                if is_match:
                    return self._all(body)
                may_have_matched |= is_match is None
        return True

    def _loop(self, node: "Node", body: "Node") -> None:
        place = self.expander.place(node)
        values = node.children_by_field_name("value")
        words = self.expander.words(values) if values else self.scope.arguments or []
        header = text(node).partition("((")[2].partition("))")[0].split(";")
        is_endless = node.type == "while_statement" and text(parts(node)[0]) in ("true", ":")
        last_step = self.run.steps + (_ENDLESS_LOOP_STEPS if is_endless else _LOOP_STEPS)
        for turn in range(MAX_ITEMS):
            if self.run.steps > last_step:
                message = "this loop takes too many steps, so only its first turns were checked."
                self.run.remarks.append(
                    Finding("note" if is_endless else "warning", place, message)
                )
                return
            before, is_last = dict(self.scope.values), False
            if node.type == "for_statement":
                if turn == len(words):
                    return
                if (name := text(parts(node)[0])) in self.scope.references:
                    self.scope.references = self.scope.references | {name: words[turn].text}
                else:
                    self.scope.set(name, words[turn])
            elif node.type == "c_style_for_statement":
                self.expander.number(header[-1 if turn else 0], place)
                value = self.expander.number("".join(header[1:2]).strip() or "1", place)
                if value == "0":
                    return
                is_last = not is_known(value)
            else:
                inputs, test = (self.scope.arguments, self.unread), parts(node)[:-1]
                status = self._condition(test, may_ask=False)
                reads_arguments = "$#" in text(test[0]) or "$1" in text(test[0])
                if status is (text(node.children[0]) == "until") or (
                    status is None and (reads_arguments or self._is_idle(body))
                ):
                    return
                is_last = status is None
            try:
                self._all(parts(body))
            except _Jump as jump:
                if jump.kind not in ("break", "continue"):
                    raise
                is_last |= jump.kind == "break"
            if node.type == "while_statement":
                is_last |= (before, *inputs) == (
                    self.scope.values,
                    self.scope.arguments,
                    self.unread,
                )
            if is_last:
                return

    def _condition(self, nodes: Sequence["Node"], may_ask: bool) -> Status:
        outer, self.may_ask = self.may_ask, may_ask
        try:
            return self._all(nodes)
        finally:
            self.may_ask = outer

    def _is_idle(self, node: "Node", depth: int = 0) -> bool:
        """Whether it can only print, wait or give up, so that its condition need not be known."""
        for inner in descendants(node):
            name = text(inner) if inner.type == "command_name" else ":"
            if inner.type in _CHANGES - ({"declaration_command"} if depth else set()):
                return False
            if inner.type == "command" and text(inner).startswith("printf -v"):
                return False
            if inner.type == "test_command" and inner == node:
                return False
            if name in self.scope.functions and depth < 3:
                if not self._is_idle(self.scope.functions[name][0], depth + 1):
                    return False
            elif name not in programs.BYSTANDERS and name not in _JUMPS:
                return False
        return True
