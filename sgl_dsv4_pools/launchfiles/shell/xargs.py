"""The commands that `xargs` makes of its input."""

import getopt
import shlex

from sgl_dsv4_pools.launchfiles.command import Word
from sgl_dsv4_pools.launchfiles.shell.expansion import MAX_ITEMS
from sgl_dsv4_pools.launchfiles.unknown import unknown


def commands(words: list[Word], stdin: Word | None) -> list[list[Word]]:
    """`words` start with xargs. Input that cannot be followed is one unresolved word."""
    unseen = Word(unknown("the input of xargs"), words[0].place)
    try:
        pairs, rest = getopt.getopt([word.text for word in words[1:]], "rtI:L:n:P:")
        options, command = dict(pairs), words[len(words) - len(rest) :]
        text, place = stdin or unseen
        lines = [split for line in text.splitlines() if (split := shlex.split(line))]
        size = int(options.get("-L") or options.get("-n") or 0)
    except (getopt.GetoptError, ValueError):
        return [
            [Word("env", unseen.place), *words[1:], unseen]
        ]  # a wrapper, whose options are skipped
    command = command or [Word("echo", place)]
    if mark := options.get("-I"):
        filled = (" ".join(line) for line in lines[:MAX_ITEMS])
        return [[Word(w.text.replace(mark, line), w.place) for w in command] for line in filled]
    units = lines if "-L" in options else [[item] for line in lines for item in line]
    size = size if size > 0 else len(units) or 1
    starts = range(0, max(len(units), "-r" not in options), size)[:MAX_ITEMS]
    return [
        command + [Word(item, place) for unit in units[at : at + size] for item in unit]
        for at in starts
    ]
