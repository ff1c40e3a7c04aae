"""Text that only the real launch would know, carried through as a mark that names its source.

A mark has no blank or special character, so it survives being split and parsed again.
"""

import re

MARK = re.compile("\ue000((?:[0-9a-f]{2})*)\ue001")


def unknown(source: str) -> str:
    return f"\ue000{shown(source)[:80].encode(errors='replace').hex()}\ue001"


def is_known(text: str) -> bool:
    return not MARK.search(text)


def sources(text: str) -> list[str]:
    return list(dict.fromkeys(shown(mark[0]) for mark in MARK.finditer(text)))


def shown(text: str) -> str:
    return MARK.sub(lambda mark: bytes.fromhex(mark[1]).decode(errors="replace"), text)


def how_to_supply(text: str) -> str:
    named = (re.fullmatch(r"\$[({]?(\w+|[@*])[)}]?", source) for source in sources(text))
    names = dict.fromkeys(re.sub(r"^(\d+|\*)$", "@", match[1]) for match in named if match)
    if not names:
        return "Type the value in its place."
    return f"Supply it with {' '.join(f'--env {name}=VALUE' for name in names)}."
