"""One server's flags and variables as typed, and what SGLang makes of them."""

import re
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple

from sgl_dsv4_pools.config import sglang_settings
from sgl_dsv4_pools.config.features import HANDOFF, PAIRING
from sgl_dsv4_pools.config.flags import OPTIONS, Settings, read_settings
from sgl_dsv4_pools.config.releases import FULL_RELEASE
from sgl_dsv4_pools.geometry.device_budget import DEFAULT_SWA_RATIO, DeviceRank, stage_layers
from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.files import TRUE_WORDS, boolean, fraction, whole_number
from sgl_dsv4_pools.geometry.layout import CacheOptions, Layout
from sgl_dsv4_pools.geometry.model import ModelShape
from sgl_dsv4_pools.geometry.pages import LOGICAL_PAGE_TOKENS, WINDOW_TOKENS, ceil_div
from sgl_dsv4_pools.geometry.sharding import ExchangeSizes
from sgl_dsv4_pools.launchfiles.parsers import sglang_parser
from sgl_dsv4_pools.launchfiles.unknown import is_known
from sgl_dsv4_pools.protocol.description import NO_SPECULATION, Description

ROLES = ("prefill", "decode")
HOPPER, SM100, SM120 = "Hopper", "SM100", "SM120"
NAMES = {
    name: key for key, known in sglang_settings.SETTINGS.items() for name in (key, *known.aliases)
}
_SUFFIXES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}
DEFAULT_CHUNK_TOKENS = 8192  # SGLang's on an H100 or H200
DEFAULT_CONTEXT_TOKENS = 1 << 20
# SGLang's defaults.
_DEFAULT_REQUESTS, _DEFAULT_DRAFT_TOKENS, _DSPARK_BLOCK, _RETIRE_TOKENS = 256, 4, 7, 128
_PREFIX_TAILS_A_REQUEST = 4
_FEW_REQUESTS = 32  # up to so many a rank, decode gets two extra slots for each


class Typed(NamedTuple):
    name: str  # "--flag" or "VARIABLE"
    text: str | None  # None for a bare flag
    place: str
    words: tuple[str, ...] = ()  # all that the parser gets of it
    is_from_config: bool = False


@cache
def setting_for(name: str) -> str | None:
    """The setting that `name` spells, abbreviates or aliases, if it bears on the cache."""
    if not name.startswith("--"):
        return NAMES.get(name)
    name = name.replace("_", "-")
    if name in NAMES or name in sglang_settings.LOOKALIKES:
        return NAMES.get(name)
    completions = {key for spelling, key in NAMES.items() if spelling.startswith(name)}
    return completions.pop() if len(completions) == 1 else None


@cache
def _in_full(name: str) -> str:
    if not name.startswith("--"):
        return name
    matches = sglang_parser(FULL_RELEASE).matches(name.replace("_", "-"))
    return matches[0] if len(matches) == 1 else name


class Launch:
    """Index it by a setting's name for its value, or SGLang's default."""

    def __init__(self, typed: Iterable[Typed], place: str, role: str | None = None) -> None:
        self.typed, self.place = list(typed), place
        self.given: dict[str, list[tuple[Typed, Any]]] = {}
        for item in self.typed:
            key = setting_for(item.name)
            if key and (item.text != "" or key.startswith("--")):  # an empty variable is unset
                self.given.setdefault(key, []).append((item, _parse(key, item)))
        self.role: str = role or self["--disaggregation-mode"]
        self.plugin = self._plugin()
        is_legacy = self["--enable-dp-attention"] and self["--attn-dp-size"] == 1
        self.attn_dp: int = self["--dp-size" if is_legacy else "--attn-dp-size"]
        self.replicas: int = 1 if is_legacy else self["--dp-size"]
        by_cp = max(self["--tp-size"] // self.attn_dp, 1)
        self.attn_cp: int = by_cp if self["--enable-prefill-cp"] else self["--attn-cp-size"]
        self.attn_tp: int = max(self["--tp-size"] // self.attn_dp // self.attn_cp, 1)

    def value(self, key: str) -> Any:
        return (
            self.given[key][-1][1] if key in self.given else sglang_settings.SETTINGS[key].default
        )

    __getitem__ = value

    def lookup(self, name: str) -> Any:
        """Also of a flag that is no cache setting, as text, or of a variable, as a switch."""
        if name in NAMES:
            return self[name]
        item = self._last(name)
        if item is None or not is_known(item.text or ""):
            return None
        flag = sglang_parser(FULL_RELEASE).flags.get(name)
        if flag and flag.nargs != 0:
            return item.text
        return item.text is None or item.text.strip().lower() in TRUE_WORDS

    def place_of(self, *keys: str) -> str:
        return next((item.place for item in map(self._last, keys) if item), self.place)

    def _last(self, name: str) -> Typed | None:
        if name in NAMES:
            return self.given[name][-1][0] if name in self.given else None
        named = (item for item in reversed(self.typed) if name == _in_full(item.name))
        return next(named, None)

    @property
    def backend(self) -> str:
        return self["--disaggregation-transfer-backend"].removesuffix("_tcp")

    @property
    def speculation(self) -> str:
        algorithm = self["--speculative-algorithm"]
        return algorithm.upper().replace("NEXTN", "EAGLE") if algorithm else NO_SPECULATION

    @property
    def context_tokens(self) -> int | None:
        """None unless it is given as a size, such as 131072 or 128Ki."""
        try:
            return _tokens(self["--context-length"], "")
        except ConfigError:
            return None

    def draft_tokens(self, shape: ModelShape) -> int:
        asked, steps = self["--speculative-num-draft-tokens"], self["--speculative-num-steps"]
        if self.speculation == "DSPARK":
            block = self["--speculative-dspark-block-size"] or shape.dspark_block
            return block + 1 if block else asked or _DSPARK_BLOCK + 1
        if self.speculation == NO_SPECULATION:
            return 0
        return (asked or _DEFAULT_DRAFT_TOKENS) if steps is None else steps + 1

    def layout(self, shape: ModelShape, gpu: str = HOPPER) -> Layout:
        backend, asked = self["--dsv4-attn-backend"], self["SGLANG_DSV4_KV_LAYOUT"]
        if backend == "auto" and shape.kv_source_layers and gpu == SM100:
            is_pinned = "SGLANG_DSV4_KV_LAYOUT" in self.given and asked == "v4"
            is_split = self.role == "null" and self.attn_tp > 1
            backend = "flashmla" if is_pinned or is_split else "flashmla_mega"
        if backend == "trtllm":
            asked = "uniform_fp8"
        elif asked == "auto" or (backend == "flashmla_mega" and asked == "v4"):
            asked = "v41" if gpu == SM100 or backend == "flashmla_mega" else "v4"
        compressed = self["SGLANG_DSV4_COMPRESSED_KV_LAYOUT"]
        is_half = self["SGLANG_DSV4_COMPRESS_STATE_DTYPE"].startswith("b")
        cache = CacheOptions(
            indexer_format="fp4" if self["--enable-deepseek-v4-fp4-indexer"] else "fp8",
            kv_layout=asked,
            compressed_kv_layout=compressed if asked.startswith("v41") else "auto",
            state_dtype="bfloat16" if is_half else "float32",
            online_c128=self["SGLANG_OPT_USE_ONLINE_COMPRESS"],
            draft_tokens=self.draft_tokens(shape),
            window_page_size=64 if gpu == SM120 and self["SGLANG_OPT_SM120_DIRECT_SWA_KV"] else 256,
        )
        return Layout(shape, cache)

    def description(self, shape: ModelShape, gpu: str) -> Description:
        layout = self.layout(shape, gpu)
        return Description.of(
            layout,
            backend=self.backend,
            speculation=self.speculation,
            kv_shards=self.shards,
            sends_shards=self.plugin.enabled and not {HANDOFF, PAIRING} & self.plugin.disabled,
        )

    @property
    def ranks_a_node(self) -> int:
        """Of one data-parallel replica."""
        return self["--tp-size"] * self["--pp-size"] // self["--nnodes"]

    @property
    def shards(self) -> int:
        return self.attn_tp if self.plugin.shard_kv else 1

    def exchange_bytes(self, shape: ModelShape) -> int:
        if self.shards == 1:
            return 0
        chunk = self["--chunked-prefill-size"]
        sizes = ExchangeSizes.of(
            self.shards,
            self._requests,
            self.draft_tokens(shape),
            shape.index_topk,
            self.context_tokens or DEFAULT_CONTEXT_TOKENS,
            None if self.role == "decode" else (chunk or DEFAULT_CHUNK_TOKENS) // self.attn_dp,
        )
        return sizes.size_bytes

    def stages(self, shape: ModelShape, gpu: str = HOPPER) -> list[DeviceRank]:
        whole = self.layout(shape, gpu)
        return [
            DeviceRank(
                Layout(shape, replace(whole.options, layers=layers)),
                self._requests + 1 + self._extra_slots,
                self["--swa-full-tokens-ratio"] or DEFAULT_SWA_RATIO,
                self.swa_page_cap(shape),
                self.shards,
                self.exchange_bytes(shape),
            )
            for layers in stage_layers(len(shape.ratios), self["--pp-size"])
        ]

    def swa_page_cap(self, shape: ModelShape) -> int:
        """Given no ratio, SGLang sizes V4.1's SWA pages by its requests. Otherwise 0."""
        chunk = (self["--chunked-prefill-size"] or DEFAULT_CHUNK_TOKENS) // self.attn_dp
        is_decode, drafts = self.role == "decode", self.draft_tokens(shape)
        if not shape.kv_source_layers or self["--swa-full-tokens-ratio"]:
            return 0
        if chunk <= 0 and not is_decode:
            return 0
        page, tails = LOGICAL_PAGE_TOKENS, self["--swa-prefix-tails"]
        if tails is None:
            has_no_cache = is_decode or self["--disable-radix-cache"]
            tails = 0 if has_no_cache else _PREFIX_TAILS_A_REQUEST * self._requests
        each = WINDOW_TOKENS + page + max(2 * drafts, 1) + page - 1
        if is_decode:
            each, in_flight = each + _RETIRE_TOKENS, 0
            if drafts:
                each += 2 * page
        else:
            each += _RETIRE_TOKENS * max(drafts, 1)
            in_flight = chunk * (1 if self["--disable-overlap-schedule"] else 2) + page
        idle = (tails + self._extra_slots) * (WINDOW_TOKENS + page)
        return ceil_div(each * self._requests + in_flight + idle, page)

    @property
    def _requests(self) -> int:
        return max((self["--max-running-requests"] or _DEFAULT_REQUESTS) // self.attn_dp, 1)

    @property
    def _extra_slots(self) -> int:
        if self.role != "decode":
            return 0
        asked, extra = self["--max-running-requests"], self["--disaggregation-decode-extra-slots"]
        if extra is None:
            each = max((asked or 0) // (self.attn_dp * self.replicas), 1)
            extra = 2 * each if asked and each <= _FEW_REQUESTS else 0
        return extra

    def _plugin(self) -> Settings:
        flags, variables = (
            {name: str(self[name]) for name in names if name in self.given}
            for names in zip(*((o.flag, o.variable) for o in OPTIONS.values()), strict=True)
        )
        try:
            return read_settings(flags, variables)
        except ConfigError as error:
            named = [name for name in (*flags, *variables) if name in str(error)]
            place = self.place_of(*reversed(named))
            raise ConfigError(f"{place}: {error}".removeprefix(": ")) from None


def _parse(key: str, item: Typed) -> Any:
    known, what = sglang_settings.SETTINGS[key], f"{item.place}: {item.name}".removeprefix(": ")
    if known.kind == sglang_settings.SWITCH:
        return item.text is None or boolean(item.text, what)
    if item.text is None:
        raise ConfigError(f"{what} needs a value")
    text = item.text.strip()
    if text.startswith("$") and known.kind != sglang_settings.TEXT:
        raise ConfigError(f"{what} is {text[:40]}, and variables are not expanded. Type its value.")
    if isinstance(known.kind, tuple):
        if text.lower() not in known.kind:
            raise ConfigError(f"{what} must be one of {', '.join(known.kind)}; got {text[:40]!r}")
        return text.lower()
    if known.kind == sglang_settings.TOKENS:
        return _tokens(text, what)
    if known.kind in (sglang_settings.COUNT, sglang_settings.INTEGER):
        return whole_number(
            text, what, known.least if known.kind == sglang_settings.COUNT else -1, 1 << 24
        )
    if known.kind in (sglang_settings.SHARE, sglang_settings.RATIO):
        return fraction(text, what, 1 if known.kind == sglang_settings.SHARE else 1000)
    return text


def _tokens(text: str, what: str) -> int:
    if match := re.fullmatch(r"(\d{1,12}(?:\.\d{1,9})?)([kMG]|[KMG]i)", text):
        text = str(int(Decimal(match[1]) * _SUFFIXES[match[2]]))
    return whole_number(text, f"{what} (k, M, Ki or Mi may follow)", 1, 1 << 40)
