"""What a server tells its peers about the meaning of its bytes, and which two may pair."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sgl_dsv4_pools.geometry.layout import Layout

# Raised only for a change that an older peer cannot ignore. A new field needs none:
# peers compare the fields that both of them state.
VERSION = 1
LIMIT_BYTES = 16 << 10
NO_SPECULATION = "none"
STATE_KEY = "dsv4_pools"  # of the description in a scheduler's state, in `/server_info`
ON_PROOF = "acknowledges_on_proof"  # stated by a prefill that will acknowledge every abort
CHECKS_LENGTHS = "checks_prompt_lengths"  # stated by a prefill that reads `PromptLength`
NO_SHARDS_SENT = (
    "decode has --dsv4-pools-shard-kv, and this prefill cannot send each rank its own pages. "
    "Run prefill on this release of the plugin, with its handoff."
)
NO_SHARDS_TAKEN = (
    "prefill has --dsv4-pools-shard-kv, and a stock decode would take one rank's pages for all. "
    "Give decode --enable-dsv4-pools."
)
# These drafts read KV that their prefill wrote, so decode cannot run them alone.
_NEEDS_PREFILL_DRAFT = ("DSPARK", "DFLASH")

Value = str | int | bool


class HandshakeError(ValueError):
    """A peer's handshake cannot be read."""


class Field(NamedTuple):
    label: str
    fix: str


_SAME_MODEL = "Serve the same --model-path on both."
_SAME_SPECULATION = (
    "Pass the same --speculative-algorithm and --speculative-num-draft-tokens to both, "
    "or speculate on decode alone."
)
_SAME_DSPARK = "Pass the same --speculative-algorithm and --speculative-dspark-block-size to both."
# The fields that must be equal, causes before their effects.
MUST_MATCH = {
    "backend": Field("the transfer backend", "Pass the same --disaggregation-transfer-backend."),
    "num_layers": Field("the number of layers", _SAME_MODEL),
    "ratios": Field("the layers' compress ratios", _SAME_MODEL),
    "kv_source_layers": Field("the KV source layers", _SAME_MODEL),
    "index_head_dim": Field("the indexer's head size", _SAME_MODEL),
    "sliding_window": Field("the sliding window", _SAME_MODEL),
    "page_size": Field("the page size", "Pass the same --page-size."),
    "kv_layout": Field(
        "the KV layout", "Use the same SGLANG_DSV4_KV_LAYOUT and --dsv4-attn-backend on both."
    ),
    "compressed_kv_layout": Field(
        "the compressed KV layout", "Set SGLANG_DSV4_COMPRESSED_KV_LAYOUT alike on both."
    ),
    "indexer_format": Field(
        "the indexer format", "Pass --enable-deepseek-v4-fp4-indexer to both or to neither."
    ),
    "state_dtype": Field("the state dtype", "Set SGLANG_DSV4_COMPRESS_STATE_DTYPE alike on both."),
    "online_c128": Field(
        "online c128 compression", "Set SGLANG_OPT_USE_ONLINE_COMPRESS on both or on neither."
    ),
    "window_page_size": Field(
        "the window's physical page size",
        "Set SGLANG_OPT_SM120_DIRECT_SWA_KV=0 on the server with SM120 GPUs.",
    ),
    "speculation": Field("speculation", _SAME_SPECULATION),
    "ring_rows": Field("the state rings", _SAME_SPECULATION),
}
_SPECULATION_FIELDS = ("speculation", "ring_rows")
_EFFECTS = {"kv_layout": "compressed_kv_layout", "online_c128": "ring_rows"}


@dataclass(frozen=True)
class Description:
    """The same for every rank of a server: it holds no pool size and no stage."""

    fields: Mapping[str, Value]

    @classmethod
    def of(
        cls,
        layout: Layout,
        *,
        backend: str,
        speculation: str = NO_SPECULATION,
        page_size: int = 256,
        sliding_window: int = 128,
        window_by_request: bool = False,
        cp_shards: bool = False,
        kv_shards: int = 1,
        sends_shards: bool = False,
    ) -> Description:
        model, options = layout.model, layout.options
        ratios = sorted(set(model.ratios) - {0})
        fields: dict[str, Value] = {
            "backend": backend,
            "num_layers": len(model.ratios),
            "ratios": ",".join(map(str, model.ratios)),
            "kv_source_layers": ",".join(map(str, model.kv_source_layers)) or "none",
            "index_head_dim": model.index_head_dim,
            "sliding_window": sliding_window,
            "page_size": page_size,
            "kv_layout": options.kv_layout,
            "compressed_kv_layout": " ".join(f"c{r}:{layout.record_format(r)}" for r in ratios),
            "window_page_size": options.window_page_size,
            "speculation": speculation,
            "ring_rows": " ".join(f"c{r}:{layout.ring_rows(r)}" for r in ratios if r != 1),
            # Stated, not compared: a window kept by request pairs with a paged one.
            "window_by_request": window_by_request,
            "cp_shards": cp_shards,
        }
        if kv_shards > 1:
            fields["kv_shards"] = kv_shards
        if sends_shards:
            fields["sends_shards"] = True
        # A setting counts only where the model has a layer that it changes.
        if 4 in ratios:
            fields["indexer_format"] = options.indexer_format
        if 4 in ratios or 128 in ratios:
            fields["state_dtype"] = options.state_dtype
        if 128 in ratios:
            fields["online_c128"] = options.online_c128
        return cls(fields)

    @property
    def layout_digest(self) -> str:
        """Equal for servers that can pair. Speculation is left out, as decode may run it alone."""
        compared = [self.fields.get(n) for n in MUST_MATCH if n not in _SPECULATION_FIELDS]
        return f"{zlib.crc32(json.dumps(compared).encode()):08x}"

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, "fields": self.fields}, sort_keys=True).encode()

    @classmethod
    def decode(cls, data: bytes) -> Description:
        document = parse_message(data)
        version, fields = document.get("version"), document.get("fields")
        if type(version) is not int or version != VERSION:
            raise HandshakeError(
                f"its handshake is version {shown(version)} and ours is {VERSION}; "
                "install the same sgl-dsv4-pools release on both"
            )
        stated = fields.items() if isinstance(fields, dict) else ()
        known = {name: value for name, value in stated if isinstance(value, Value)}
        if not {"backend", "ratios", "speculation"} <= set(known):
            raise HandshakeError("its handshake lacks the layout")
        return cls(known)


def parse_message(data: bytes) -> dict[str, Any]:
    if len(data) > LIMIT_BYTES:
        raise HandshakeError(f"its handshake is over the limit of {LIMIT_BYTES >> 10} KiB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        raise HandshakeError("its handshake is cut short or is not JSON") from None
    if not isinstance(document, dict):
        raise HandshakeError("its handshake is not a JSON object")
    return document


def speculates_on_decode_only(prefill: Description, decode: Description) -> bool:
    """Whether the two differ in a way that the sender translates."""
    theirs = decode.fields["speculation"]
    return prefill.fields["speculation"] == NO_SPECULATION and theirs not in (
        NO_SPECULATION,
        *_NEEDS_PREFILL_DRAFT,
    )


def mismatch(prefill: Description, decode: Description) -> str | None:
    """Why these two may not pair, if they may not."""
    return next((message for _, message in mismatches(prefill, decode)), None)


def mismatches(prefill: Description, decode: Description) -> Iterator[tuple[str, str]]:
    """Each field that differs, and why it may not; but not one that follows from another."""
    passed = set(_SPECULATION_FIELDS if speculates_on_decode_only(prefill, decode) else ())
    if "kv_shards" in decode.fields and not prefill.fields.get("sends_shards"):
        yield "kv_shards", NO_SHARDS_SENT
    has_dspark = "DSPARK" in (prefill.fields["speculation"], decode.fields["speculation"])
    for name, field in MUST_MATCH.items():
        ours, theirs = prefill.fields.get(name), decode.fields.get(name)
        if name not in passed and None not in (ours, theirs) and ours != theirs:
            passed |= {other for other in MUST_MATCH if MUST_MATCH[other].fix == field.fix}
            passed.add(_EFFECTS.get(name, name))
            fix = _SAME_DSPARK if has_dspark and name in _SPECULATION_FIELDS else field.fix
            yield (
                name,
                (
                    f"prefill and decode disagree on {field.label}: {shown(ours)} on prefill, "
                    f"{shown(theirs)} on decode. {fix}"
                ),
            )


def shown(value: object, limit: int = 400) -> str:
    """A peer's value as one line of a log."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return "".join(c if c.isprintable() else "?" for c in str(value)[:limit])
