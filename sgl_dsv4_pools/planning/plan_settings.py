"""The settings that a plan starts from: a file's server, under what was typed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.config.sglang_settings import CHANGES, SETTINGS, SWITCH
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.launchfiles.command import Command
from sgl_dsv4_pools.launchfiles.config_files import CONFIG
from sgl_dsv4_pools.launchfiles.launch import Launch, Typed, setting_for
from sgl_dsv4_pools.launchfiles.parsers import sglang_parser
from sgl_dsv4_pools.launchfiles.unknown import how_to_supply, is_known, shown
from sgl_dsv4_pools.planning.capacity import MAX_RANKS
from sgl_dsv4_pools.planning.check import shape_of
from sgl_dsv4_pools.planning.gpus import Gpu
from sgl_dsv4_pools.planning.models import Model, find_model, model_at
from sgl_dsv4_pools.planning.rules.fixes import fixed
from sgl_dsv4_pools.planning.rules.parser import DEPRECATED, parse, refusals
from sgl_dsv4_pools.planning.rules.unresolved import unknown_settings, unresolved_findings
from sgl_dsv4_pools.protocol.description import NO_SPECULATION

HICACHE = "--enable-hierarchical-cache"
_PLANNED = ("--model-path", "--enable-dsv4-pools", "SGLANG_ENABLE_DSV4_POOLS")
_SECRETS = ("--api-key", "--admin-api-key")


@dataclass
class PlanInputs:
    settings: dict[str, str] = field(default_factory=dict)  # those that bear on the cache
    other_words: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    command: Command | None = None

    def model(self, typed: str | None) -> Model:
        """The file's own path stays in the command, unless it names another model."""
        if self.command is None:
            return find_model(typed or "")
        launch = Launch((t for t in self.command.typed if "model" in t.name), self.command.place)
        path = launch["--model-path"] if is_known(launch["--model-path"] or "") else None
        try:
            named = shape_of(launch, self.command.model)
        except ConfigError:
            if typed is None:
                raise
            named = None
        if typed is not None:
            model = find_model(typed)
            return model._replace(path=path) if path and named in (None, model.shape) else model
        if named is None or not (named.output_groups or model_at(path, named).config):
            raise ConfigError(f"{self.command.place}: this does not say which model. Pass --model.")
        return model_at(path, named)


def choose_server(commands: Sequence[Command], number: int | None, role: str | None) -> PlanInputs:
    """By its number, or else the first in `role`, or else the first that prefills."""
    if number is not None and number > len(commands):
        raise ConfigError(f"--server is {number}, and the file has {len(commands)}. Lower it.")
    ranked = sorted(commands, key=lambda c: (c.role != role, c.role == "decode"))
    command = commands[number - 1] if number else ranked[0]
    start = _start_from(fixed(command, FULL_RELEASE))
    if len(commands) > 1:
        start.notes.insert(
            0,
            f"This is server {commands.index(command) + 1} of {len(commands)}, at {command.place}. "
            "--server N or --disaggregation-mode picks another.",
        )
    return start


def is_cache_variable(name: str) -> bool:
    is_gone = any(change.holds_in(FULL_RELEASE) for change in CHANGES.get(name, ()))
    return name in SETTINGS and not is_gone


def launch_of(settings: dict[str, str]) -> Launch:
    typed = (Typed(name, text, "") for name, text in settings.items())
    return Launch([*typed, Typed("--enable-dsv4-pools", None, "")], "")


def completed(settings: dict[str, str], shape: ModelShape, gpu: Gpu) -> dict[str, str]:
    """Spelled as the newest SGLang takes it, with what the plan depends on written out."""
    settings, typed_in = dict(settings), launch_of(settings)
    ranks, drafts = typed_in["--tp-size"] * typed_in["--pp-size"], typed_in.draft_tokens(shape)
    if ranks > MAX_RANKS:
        raise ConfigError(f"{ranks:,} ranks are over the limit of {MAX_RANKS:,}")
    if settings.pop("--enable-dp-attention", None) and typed_in.replicas == 1:
        settings.pop("--dp-size", None)
        settings["--attn-dp-size"] = str(typed_in.attn_dp)
    if typed_in.replicas > 1 and ranks * typed_in.replicas > 2 * gpu.a_node:
        raise ConfigError(
            f"--dp-size {typed_in.replicas} is that many servers of {ranks} GPUs on one node. "
            f"For DP attention write --attn-dp-size {typed_in.replicas}."
        )
    if typed_in["--speculative-num-draft-tokens"] not in (None, drafts or None):
        raise ConfigError(
            "--speculative-num-draft-tokens needs --speculative-algorithm, and is one more than "
            "EAGLE's --speculative-num-steps or DSpark's block size"
            + (f": {drafts}" if drafts else "")
        )
    if ranks > gpu.a_node:
        nodes = next(n for n in range(ceil_div(ranks, gpu.a_node), ranks + 1) if ranks % n == 0)
        settings.setdefault("--nnodes", str(nodes))
    if typed_in.speculation != NO_SPECULATION:
        settings["--speculative-algorithm"] = typed_in.speculation
    elif any(flag.startswith("--speculative") for flag in settings):
        raise ConfigError("speculation needs --speculative-algorithm; for MTP, EAGLE")
    if typed_in.speculation == "EAGLE":
        settings["--speculative-num-draft-tokens"] = str(drafts)
        settings.setdefault("--speculative-num-steps", str(drafts - 1))
        settings.setdefault("--speculative-eagle-topk", "1")
    if (typed_in.swa_page_cap(shape) or typed_in.shards > 1) and typed_in.role != "decode":
        settings.setdefault("--chunked-prefill-size", str(gpu.chunk_tokens))
    return settings


def _start_from(command: Command) -> PlanInputs:
    for item in unknown_settings(command):
        text = item.text or ""
        raise ConfigError(f"{item.place}: {item.name} is {shown(text)}. {how_to_supply(text)}")
    remarks = (*command.remarks, *unresolved_findings(command, FULL_RELEASE, is_strict=False))
    start = PlanInputs(notes=[f"{r.place}: {r.message}" for r in remarks if r.severity != "note"])
    start.command = command
    for key, given in Launch(command.typed, command.place).given.items():
        item, value = given[-1]
        is_kept = key.startswith("--") or is_cache_variable(key)
        if is_kept and key not in _PLANNED and value is not False and is_known(item.text or ""):
            start.settings[key] = "1" if SETTINGS[key].kind == SWITCH else item.text or ""
    if command.role != "null":
        start.settings["--disaggregation-mode"] = command.role
    refused = [r.item for r in refusals(command, FULL_RELEASE) if r.kind != DEPRECATED]
    left_out = []
    for item in (t for t in command.typed if t.words and not setting_for(t.name)):
        parsed = parse(item, command, FULL_RELEASE)
        words = [parsed.name, *parsed.values] if "=" not in item.words[0] else [item.words[0]]
        is_ours = parsed.flag in sglang_parser(FULL_RELEASE).flags.values()
        if item in refused or not (is_ours and is_known("".join(words))) or item.name in _SECRETS:
            left_out.append(shown(parsed.name or item.words[0]))
        elif parsed.matches != [CONFIG]:
            start.other_words += words
    if left_out:
        start.notes.append(
            f"The command leaves out {', '.join(left_out)}: unresolved, secret, or not taken by "
            f"SGLang {FULL_RELEASE}'s own parser."
        )
    return start
