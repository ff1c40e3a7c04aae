"""Canary prompts through a serving fleet, and the digests that its ranks took of them."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sgl_dsv4_pools.config import features
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.protocol.canary import (
    DELTA,
    DIRECT,
    GATHERED,
    HOST,
    MAPPED,
    TOKEN_IDS,
    Canary,
    Record,
    differing,
)
from sgl_dsv4_pools.protocol.description import shown
from sgl_dsv4_pools.verify.fleet import (
    HttpFailure,
    Info,
    ask,
    our_states,
    server_info,
)

PROVED, DIFFERS, NOT_REACHED = "proved", "differs", "not reached"
RECEIVED = "received"
_PROMPT_TOKENS = 2400
_MOST_PROMPTS_A_ROUND = 8  # of four canaries each: a rank remembers 32
_ANSWER_TOKENS, _ANSWER_S = 2, 120
_MOST_NAMED = 4  # of the entries that differ


class Group(NamedTuple):
    """The ranks that serve a request together."""

    url: str
    role: str
    dp_rank: int


class Result(NamedTuple):
    server: str
    role: str
    dp_rank: int
    path: str
    outcome: str
    tp_ranks: list[int]  # that took the path
    detail: str


class _Seen(NamedTuple):
    group: Group
    ring_rows: object
    by_rank: dict[int, Record]


class Verifier:
    def __init__(self, router: str, servers: Sequence[str], key: str | None) -> None:
        self._router, self._servers, self._key = router, servers, key
        self.errors: list[str] = []
        self.num_canaries = 0
        self._results: dict[tuple[Group, str], Result] = {}
        self._unable: set[Group] = set()
        self._asked_to_map: dict[Group, set[Group]] = {}  # the decodes, by prefill
        infos = self._infos()
        for url, info in infos.items():
            self._expect(url, info)
        self._dynamo_model = _dynamo_model(infos)
        for role in ("prefill", "decode"):
            if not any(group.role == role for group, _ in self._results):
                raise ConfigError(
                    f"no {role} server is behind {router}. Give the address of SGLang's router "
                    "or Dynamo's frontend, or name each server with --server."
                )

    @property
    def results(self) -> list[Result]:
        return list(self._results.values())

    def run(self, rounds: int, say: Callable[[str], None]) -> None:
        """A router picks the servers, so it can take several rounds to reach them all."""
        groups = {group for group, _ in self._results}
        for number in range(1, rounds + 1):
            left = [
                group
                for (group, _), result in self._results.items()
                if result.outcome == NOT_REACHED and group not in self._unable
            ]
            if not left or self.errors or any(r.outcome == DIFFERS for r in self.results):
                break
            say(f"Round {number}: {len(left)} of {len(self._results)} paths to go")
            sent = [
                self._send_prompt() for _ in range(min(len(groups) // 2, _MOST_PROMPTS_A_ROUND))
            ]
            infos = self._infos()
            for names in sent:
                self._judge({path: list(_seen(infos, name)) for path, name in names.items()})
        for prefill in self._asked_to_map:
            self._excuse_from_mapping(prefill)

    def _infos(self) -> dict[str, Info]:
        return {url: server_info(url, self._key) for url in self._servers}

    def _expect(self, url: str, info: Info) -> None:
        role = shown(info["disaggregation_mode"])
        for dp_rank, state in enumerate(our_states(info) or [{}]):
            group, active = Group(url, role, dp_rank), state.get("features") or ()
            if role == "prefill":
                paths = {
                    DIRECT: True,
                    GATHERED: features.GATHER in active,
                    MAPPED: features.MAPPED in active,
                    HOST: features.HOST in active,
                }
            else:
                paths = {RECEIVED: True, DELTA: features.DECODE_CACHE in active}
            why = "no canary took it"
            if features.VERIFY not in active:
                self._unable.add(group)
                why = f"this server runs without the plugin's {features.VERIFY} feature"
            for path in (path for path, applies in paths.items() if applies):
                self._results[group, path] = Result(*group, path, NOT_REACHED, [], why)

    def _send_prompt(self) -> dict[str, str]:
        """A new prompt for each way of sending, and the gathered one again for decode's cache."""
        names, wanted = {}, {DIRECT, GATHERED, *(path for _, path in self._results)}
        for path in (path for path in (DIRECT, MAPPED, GATHERED, DELTA) if path in wanted):
            if path != DELTA:
                prompt = random.SystemRandom().choices(TOKEN_IDS, k=_PROMPT_TOKENS)
            canary = Canary.new(path)
            names[path] = canary.name
            self.num_canaries += 1
            try:
                self._generate(canary.name, canary.marked(prompt))
            except HttpFailure as error:
                self.errors.append(f"a canary failed: {error}")
                break
        return names

    def _generate(self, name: str, prompt: list[int]) -> None:
        body: dict[str, object]
        if self._dynamo_model is None:
            sampling = {"max_new_tokens": _ANSWER_TOKENS, "temperature": 0}
            path, body = (
                "/generate",
                {"rid": name, "input_ids": prompt, "sampling_params": sampling},
            )
        else:
            path, body = "/v1/completions", {"model": self._dynamo_model, "prompt": prompt}
            body |= {"max_tokens": _ANSWER_TOKENS, "temperature": 0}
        ask(self._router, path, self._key, body, _ANSWER_S)

    def _judge(self, canaries: Mapping[str, list[_Seen]]) -> None:
        for path, seen in canaries.items():
            sides = {side.group.role: side for side in seen}
            if prefill := sides.get("prefill"):
                for rank, record in prefill.by_rank.items():
                    if record.host_changed is not None:
                        self._note(prefill.group, HOST, rank, record.host_changed)
            if prefill and (decode := sides.get("decode")):
                self._compare(prefill, decode)
                if path == MAPPED:
                    met = self._asked_to_map.setdefault(prefill.group, set())
                    met.add(decode.group)
                    if met >= {group for group, _ in self._results if group.role == "decode"}:
                        self._excuse_from_mapping(prefill.group)
        if DELTA in canaries:
            first, again = ({s.group: s.by_rank for s in canaries[p]} for p in (GATHERED, DELTA))
            for group in first.keys() & again.keys():
                for rank, record in again[group].items():
                    if group.role == "decode" and record.prefix_pages and rank in first[group]:
                        self._note(
                            group, DELTA, rank, differing(first[group][rank].kept, record.kept)
                        )

    def _excuse_from_mapping(self, prefill: Group) -> None:
        """If no decode that it has met is within its reach."""
        if (result := self._results.get((prefill, MAPPED))) and result.outcome == NOT_REACHED:
            del self._results[prefill, MAPPED]

    def _compare(self, prefill: _Seen, decode: _Seen) -> None:
        # For MTP on decode alone the state rings are widened on their way.
        is_widened = prefill.ring_rows != decode.ring_rows
        for sender, sent in prefill.by_rank.items():
            ours = {n: d for n, d in sent.sent.items() if not (is_widened and "_state/" in n)}
            for receiver, received in decode.by_rank.items() if sent.paths else ():
                entries = differing(ours, received.sent)
                self._note(decode.group, RECEIVED, receiver, entries)
                for path in sent.paths:
                    self._note(prefill.group, path, sender, entries)

    def _note(self, group: Group, path: str, rank: int, entries: list[str]) -> None:
        result = self._results.get((group, path))
        if result and result.outcome != DIFFERS:
            names = ", ".join(map(shown, entries[:_MOST_NAMED]))
            if len(entries) > _MOST_NAMED:
                names += f" and {len(entries) - _MOST_NAMED} more"
            self._results[group, path] = result._replace(
                outcome=DIFFERS if entries else PROVED,
                tp_ranks=[rank] if entries else sorted({*result.tp_ranks, rank}),
                detail=f"in {names}" if entries else "",
            )


def _dynamo_model(infos: Mapping[str, Info]) -> str | None:
    """By which Dynamo's frontend chooses these workers, or None if they are not Dynamo's."""
    workers = [info for info in infos.values() if info.get("launcher") == "dynamo"]
    models = sorted({shown(info.get("served_model_name")) for info in workers})
    if len(models) > 1:
        raise ConfigError(
            f"these workers serve {len(models)} models: {', '.join(models)}. "
            "Name the workers of one with --server."
        )
    return next(iter(models), None)


def _seen(infos: Mapping[str, Info], name: str) -> Iterator[_Seen]:
    for url, info in infos.items():
        for dp_rank, state in enumerate(our_states(info)):
            ranks: list[dict[str, Any]] = state.get("canaries") or []
            try:
                by_rank = {
                    at: Record(*(kept[name][field] for field in Record._fields))
                    for at, kept in enumerate(ranks)
                    if name in kept
                }
            except (KeyError, TypeError):
                raise ConfigError(
                    f"{url} reports its canaries in a form that we cannot read"
                ) from None
            if by_rank and len(by_rank) == len(ranks):
                group = Group(url, shown(info["disaggregation_mode"]), dp_rank)
                yield _Seen(group, state["fields"].get("ring_rows"), by_rank)
