"""The settings that a plan starts from: a file's server, under what was typed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from sgl_dsv4_pools.config.hicache import ENCODER_REPLAY
from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.config.sglang_settings import CHANGES, SETTINGS, SWITCH
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import ceil_div
from sgl_dsv4_pools.launchfiles.command import DYNAMO, SGLANG, Command
from sgl_dsv4_pools.launchfiles.config_files import CONFIG, SECTION, SECTIONS
from sgl_dsv4_pools.launchfiles.launch import Launch, Typed, setting_for
from sgl_dsv4_pools.launchfiles.parsers import sglang_variables
from sgl_dsv4_pools.launchfiles.unknown import how_to_supply, is_known, shown
from sgl_dsv4_pools.planning.capacity import MAX_RANKS
from sgl_dsv4_pools.planning.check import shape_of
from sgl_dsv4_pools.planning.gpus import Gpu
from sgl_dsv4_pools.planning.models import Model, find_model, model_at
from sgl_dsv4_pools.planning.respelling import PLUGIN_VARIABLES, without_removed_variables
from sgl_dsv4_pools.planning.rules.fixes import fixed
from sgl_dsv4_pools.planning.rules.parser import DEPRECATED, parse, refusals
from sgl_dsv4_pools.planning.rules.unresolved import unknown_settings, unresolved_findings
from sgl_dsv4_pools.protocol.description import NO_SPECULATION

ENABLE = "--enable-dsv4-pools"
# No cache settings, but they decide what the weights take and whether prefixes are reused.
FP4_EXPERTS, FORCE_MISS = "SGLANG_DSV4_FP4_EXPERTS", "SGLANG_RADIX_FORCE_MISS"
_PLANNED = ("--model-path", ENABLE, PLUGIN_VARIABLES[ENABLE])
_SECRET = re.compile(r"(api-key|_KEY|_KEY_ID|(^|_)TOKEN)$|SECRET|PASSW|CREDENTIAL", re.I)


@dataclass
class PlanInputs:
    release: str = FULL_RELEASE
    settings: dict[str, str] = field(default_factory=dict)  # those that bear on the cache
    others: list[Typed] = field(default_factory=list)  # flags and variables
    notes: list[str] = field(default_factory=list)
    command: Command | None = None  # as the file has it

    @property
    def launcher(self) -> str:
        return self.command.launcher if self.command else SGLANG

    @property
    def model_names(self) -> list[str]:
        """Besides its path."""
        recipes = self.command.model if self.command else None
        return [recipes.text if recipes else "", self.settings.get("--served-model-name", "")]

    def reworded(self, message: str) -> str:
        """Under Dynamo, with the plugin's variables in place of its flags."""
        if self.launcher != DYNAMO:
            return message
        return re.sub(r"--[\w-]+", lambda flag: PLUGIN_VARIABLES.get(flag[0], flag[0]), message)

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


def is_cache_variable(name: str, release: str) -> bool:
    is_gone = any(change.holds_in(release) for change in CHANGES.get(name, ()))
    return name in (*SETTINGS, FP4_EXPERTS, FORCE_MISS) and not is_gone


def launch_of(settings: dict[str, str], others: Iterable[Typed] = ()) -> Launch:
    typed = (Typed(name, text, "") for name, text in settings.items())
    return Launch([*others, *typed, Typed(ENABLE, None, "")], "")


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
    needs_chunk = typed_in.swa_page_cap(shape) or typed_in.shards > 1 or typed_in[ENCODER_REPLAY]
    if needs_chunk and typed_in.role != "decode":
        settings.setdefault("--chunked-prefill-size", str(gpu.chunk_tokens))
    return settings


def start_from(original: Command, release: str) -> PlanInputs:
    command = without_removed_variables(fixed(original, release), release)
    for item in unknown_settings(command):
        text = item.text or ""
        raise ConfigError(f"{item.place}: {item.name} is {shown(text)}. {how_to_supply(text)}")
    remarks = (*command.remarks, *unresolved_findings(command, release, is_strict=False))
    notes = [f"{r.place}: {r.message}" for r in remarks if r.severity != "note"]
    start = PlanInputs(release, notes=notes, command=original)
    for key, given in Launch(command.typed, command.place).given.items():
        item, value = given[-1]
        is_kept = key.startswith("--") or is_cache_variable(key, release)
        if is_kept and key not in _PLANNED and value is not False and is_known(item.text or ""):
            start.settings[key] = "1" if SETTINGS[key].kind == SWITCH else item.text or ""
    if command.role != "null":
        start.settings["--disaggregation-mode"] = command.role
    start.others, left_out = _other_settings(command, release)
    if left_out:
        start.notes.append(
            f"The command leaves out {', '.join(left_out)}: unresolved, secret, or not taken by "
            f"SGLang {release}."
        )
    return start


def _other_settings(command: Command, release: str) -> tuple[list[Typed], list[str]]:
    """Those that a printed command can have, and the names of the rest."""
    refused = [r.item for r in refusals(command, release) if r.kind != DEPRECATED]
    kept, left_out = [], []
    for item in (item for item in command.typed if not setting_for(item.name)):
        if item.words:
            parsed = parse(item, command, release)
            if parsed.matches in ([CONFIG], [SECTIONS], [SECTION]):  # its flags are written out
                continue
            name, is_taken = parsed.name or item.words[0], parsed.flag and item not in refused
            words = item.words[:1] if "=" in item.words[0] else (name, *parsed.values)
            item = item._replace(words=words)
        elif item.name.startswith("--") or not item.name or item.place == "--env":
            continue  # a switch that is off, or a value that only fills the file in
        else:
            name = item.name  # a shell can set no other than a plain one
            is_plain = name.isascii() and name.isidentifier()
            is_taken = is_plain and name not in sglang_variables(release).removed
        if (
            is_taken
            and is_known("".join((*item.words, item.text or "")))
            and not _SECRET.search(name)
        ):
            kept.append(item)
        else:
            left_out.append(shown(name))
    return kept, left_out
