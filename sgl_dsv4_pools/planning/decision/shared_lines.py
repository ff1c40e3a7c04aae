"""Changes to text that several servers read, as through a script, a variable or an anchor."""

from collections.abc import Iterable, Iterator, Sequence

from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.planning.decision.forms import Change, Forms, Placed, Target
from sgl_dsv4_pools.planning.decision.outline import Outline

_NAMES_SHOWN = 8


def merged_changes(
    placed: Sequence[tuple[Command, Placed]], servers: Sequence[Command], outline: Outline
) -> Iterator[Change]:
    """Each once. One that would reach a server that it is not for says so in its section."""
    numbers = {id(server): number for number, server in enumerate(servers, 1)}
    readers: dict[Target, dict[int, Command]] = {}
    for server in servers:
        for target in Forms(server, outline).targets_read():
            readers.setdefault(target, {})[numbers[id(server)]] = server
    alike: dict[tuple[Target, str], tuple[Change, dict[int, Command]]] = {}
    for command, (change, target) in placed:
        _, wanted = alike.setdefault((target, change.line), (change, {}))
        wanted[numbers[id(command)]] = command
    for (target, _), (change, wanted) in alike.items():
        others = {n: server for n, server in readers.get(target, {}).items() if n not in wanted}
        if others:
            section = (
                f"{change.section}, for {_names(wanted, others)} only. The same text also starts "
                f"{_names(others, wanted)}, so split it first"
            )
            change = change._replace(section=section)
        yield change


def _names(servers: dict[int, Command], apart_from: dict[int, Command]) -> str:
    """By what tells them from the others: the role, the variant or the number."""
    roles = {server.role for server in apart_from.values()}

    def name(number: int, server: Command) -> str:
        if server.role not in roles:
            return server.role.replace("null", "a single server")
        return server.variant or f"server {number}"

    return _listed(name(*each) for each in servers.items())


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _NAMES_SHOWN
    return ", ".join(distinct[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
