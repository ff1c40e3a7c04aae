"""The indexer beside SGLang's (DeepGEMM and its top-k), on a GPU. Runs in a child process."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from sglang.kernels.ops.attention.dsv4 import attn_metadata_kernels
from sglang.srt.model_executor.forward_mode import ForwardMode

from sgl_dsv4_pools.bench.results import Case
from sgl_dsv4_pools.bench.timing import gpu_ms, graph_ms
from sgl_dsv4_pools.config.flags import DEFAULT_SCRATCH_MB
from sgl_dsv4_pools.geometry.indexer_scratch import HEAD_DIM, KEY_BYTES, PAGE_KEYS
from sgl_dsv4_pools.indexer import scorers
from sgl_dsv4_pools.kernels.scores import scores_reference
from sgl_dsv4_pools.testing.rigs import runtime
from sgl_dsv4_pools.testing.rigs.indexer import HEADS, ROUNDING, StubBackend, hook_forward
from sgl_dsv4_pools.testing.rigs.process_object import PeerSpec

_TOKENS = {"8k": 8192, "128k": 1 << 17, "163840": 163840, "1m": 1 << 20}
_CAP_BYTES = DEFAULT_SCRATCH_MB << 20
_STREAMING_CAP_BYTES = 8 << 20
_PREFILL_ROWS = 8192
_VERIFY_ROWS = 4
_BATCHES = (8, 28)
_C4_LAYERS = 21
_BUFFERS = 4  # layers' keys in turn, so that the L2 cache cannot serve a repeat
_FLOP_A_SCORE = 2 * HEADS * HEAD_DIM


class IndexerBench:
    def __init__(self, spec: PeerSpec) -> None:
        runtime.publish_settings("cuda")
        self._stock_kernel = attn_metadata_kernels._page_table_positions_kernel
        hook_forward()
        self._our_kernel = attn_metadata_kernels._page_table_positions_kernel
        self._gb_per_s, self._tflops = _card_limits()

    def run(self, group: str) -> list[Case]:
        return list(getattr(self, f"_{group.replace('-', '_')}")())

    def _use(self, backend: StubBackend, cap_bytes: int | None) -> None:
        kernel = self._stock_kernel if cap_bytes is None else self._our_kernel
        attn_metadata_kernels._page_table_positions_kernel = kernel
        backend.use_ours(cap_bytes)
        backend.build_metadata()
        backend.slots.fill_(0)

    def _prefill(self) -> Iterator[Case]:
        for name in ("163840", "1m"):
            tokens = _TOKENS[name]
            backend = StubBackend("cuda", 1, tokens, tokens)
            backend.set_batch(ForwardMode.EXTEND, [tokens], [_PREFILL_ROWS])
            runs = []
            for cap_bytes in (None, _CAP_BYTES, _STREAMING_CAP_BYTES):
                self._use(backend, cap_bytes)
                mib, rounded = _peak_mib(backend.run_layer)
                is_within_cap = cap_bytes is None or rounded <= cap_bytes / (1 << 20)
                is_right = backend.is_right() and is_within_cap
                runs.append((mib, gpu_ms(backend.run_layer, 5), is_right))
            (stock_mib, stock_ms, _), *ours = runs
            for route, (mib, ms, is_right) in zip(("", "streaming/"), ours, strict=True):
                yield Case(f"scratch/{route}{name}", "MiB", stock_mib, mib, is_right)
                yield Case(f"prefill/{route}{name}", "ms", stock_ms, ms, is_right)
            flop = int(backend.queries().lengths.sum()) * _FLOP_A_SCORE
            _, ms, is_right = ours[0]
            yield Case(f"flops/prefill/{name}", "TFLOP/s", self._tflops, flop / ms / 1e9, is_right)

    def _verify(self) -> Iterator[Case]:
        for name, batch in product(("128k", "1m"), _BATCHES):
            backend, label = _verifying(batch, _TOKENS[name], _TOKENS[name]), f"{name}/b{batch}"
            times = []
            for cap_bytes in (None, _CAP_BYTES):
                self._use(backend, cap_bytes)
                times.append(_graph_ms(backend.run_layer))
            is_right = backend.is_right(_BUFFERS - 1)
            yield Case(f"verify/{label}", "ms", times[0], times[1], is_right)
            pairs_ms, ms, scores_ok = _scorers_ms(backend)
            yield Case(f"scorer/{label}", "ms", pairs_ms, ms, scores_ok)
            scores = int(backend.queries().lengths.sum())
            moved = scores // _VERIFY_ROWS * KEY_BYTES + scores * torch.float32.itemsize
            yield Case(f"bandwidth/{label}", "GB/s", self._gb_per_s, moved / ms / 1e6, scores_ok)
            flop = scores * _FLOP_A_SCORE
            yield Case(f"flops/verify/{label}", "TFLOP/s", self._tflops, flop / ms / 1e9, scores_ok)

    def _configured_context(self) -> Iterator[Case]:
        """One step: the metadata, then every c4 layer. The baseline is 128k configured."""
        for batch in _BATCHES:
            backends = [_verifying(batch, _TOKENS["8k"], _TOKENS[name]) for name in ("128k", "1m")]
            for side, cap_bytes in (("", _CAP_BYTES), ("stock/", None)):
                times = []
                for backend in backends:
                    self._use(backend, cap_bytes)
                    times.append(_graph_ms(partial(_step, backend)))
                is_right = all(
                    backend.is_right((_C4_LAYERS - 1) % _BUFFERS) for backend in backends
                )
                yield Case(f"configured-context/{side}b{batch}", "ms", times[0], times[1], is_right)


def _verifying(batch: int, tokens: int, context: int) -> StubBackend:
    backend = StubBackend("cuda", batch, tokens, context, layers=_BUFFERS, verify_rows=_VERIFY_ROWS)
    backend.set_batch(ForwardMode.TARGET_VERIFY, [tokens] * batch, [_VERIFY_ROWS] * batch)
    return backend


def _step(backend: StubBackend, _call: int) -> None:
    backend.build_metadata()
    for layer in range(_C4_LAYERS):
        backend.run_layer(layer % _BUFFERS)


def _scorers_ms(backend: StubBackend) -> tuple[float, float, bool]:
    """DeepGEMM's grouped form, our scorer, and whether ours gave the reference's scores."""
    queries = backend.queries()._replace(group=_VERIFY_ROWS)
    keys = range(queries.page_table.shape[1] * PAGE_KEYS)
    out = torch.empty((len(queries.q), len(keys)), device="cuda")

    def timed(scorer: scorers.Scorer) -> float:
        return _graph_ms(lambda layer: scorer(queries, backend.pages[layer], keys, out))

    times = timed(scorers.DeepGemmPairs(queries.lengths)), timed(scorers.triton_paged)
    wanted = scores_reference(queries.rows(slice(-1, None)), backend.pages[_BUFFERS - 1])[0]
    return *times, bool((out[-1] - wanted).abs().max() <= ROUNDING * wanted.abs().max())


def _card_limits() -> tuple[float, float]:
    """Measured: a large copy's bytes read and written, and a large fp8 matrix product."""
    source = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
    target, size, one = torch.empty_like(source), 8192, torch.ones((), device="cuda")
    a = torch.randn(size, size, device="cuda").to(torch.float8_e4m3fn)

    def multiply() -> None:
        torch._scaled_mm(a, a.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    copy_ms = gpu_ms(lambda: target.copy_(source))
    return 2 * source.nbytes / copy_ms / 1e6, 2 * size**3 / gpu_ms(multiply) / 1e9


def _peak_mib(run: Callable[[], None]) -> tuple[float, float]:
    """As asked for, and as torch rounded it, which depends on the blocks that it had at hand."""
    run()  # whatever SGLang keeps for the whole forward pass is not scratch
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()
    run()
    after = torch.cuda.memory_stats()
    asked, given = (
        (after[f"{kind}_bytes.all.peak"] - before[f"{kind}_bytes.all.current"]) / (1 << 20)
        for kind in ("requested", "allocated")
    )
    return asked, given


def _graph_ms(run_layer: Callable[[int], object]) -> float:
    return graph_ms(lambda call: run_layer(call % _BUFFERS), 2 * _BUFFERS)
