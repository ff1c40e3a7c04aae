"""A rank whose weights change through SGLang's real updater, under the storage check's hooks."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from sglang.srt.managers.scheduler_components import weight_updater

from sgl_dsv4_pools.compat.api_check import apply_hook
from sgl_dsv4_pools.compat.hicache import StorageScheduler
from sgl_dsv4_pools.device.ranks import Ranks
from sgl_dsv4_pools.geometry.host_budget import HostRequest
from sgl_dsv4_pools.hicache.storage import check, keys
from sgl_dsv4_pools.hicache.storage.markers import PageMarker
from sgl_dsv4_pools.pd.weights import digest_weights
from support.host_ranks import CheckedRank

NORM, EXPERTS = "layers.0.input_layernorm.weight", "layers.0.mlp.experts.weight"


def tensors(norm=1, expert=1):
    """Only the last rank's share of the experts differs."""
    return {NORM: torch.full((8,), float(norm)), EXPERTS: torch.tensor([0.0, expert])}


def checkpoint(folder, norm=1, expert=1):
    (path := folder / f"checkpoint-{norm}-{expert}").mkdir(exist_ok=True)
    save_file(tensors(norm, expert), path / "model.safetensors")
    return str(path)


class StoringRank(CheckedRank):
    """Stands in for the scheduler, the model and its loader too."""

    def __init__(self, spec):
        super().__init__(spec)
        self.forward_ct, self.hooks, self.check = 0, {}, None
        self.model_config = SimpleNamespace(revision=None, hf_config=SimpleNamespace())
        world = dist.group.WORLD if spec.world_size > 1 else None
        check.this_rank = lambda: Ranks(world)
        keys._PAUSE_A_CHECK = 0
        weight_updater.get_parallel = weight_updater.control_request_barrier = MagicMock
        weight_updater.control_request_all_gather_object = lambda value: [value]
        for declared, kind, _ in check.StorageCheck(self, digest_weights).hooks():
            if declared is not StorageScheduler.flush_cache:
                apply_hook(declared, kind, partial(self._call_hook, declared))

    def _call_hook(self, declared, *args, **more):
        return self.hooks[declared](*args, **more) if self.hooks else None

    def restart(self, path, config=()):
        """With no `path`, as stock SGLang."""
        self.hooks = {}
        self.start(bool(path), HostRequest(ratio=4) if path else None)
        if not path:
            return
        self.tree_cache, self.weights = self.cache, {}
        self.token_to_kv_pool_allocator = self.cache.token_to_kv_pool_allocator
        self.model_config.hf_config = SimpleNamespace(**dict(config))
        self._load_from_disk(path)
        runner = MagicMock(model_config=self.model_config)
        runner.model.named_parameters = self.weights.items
        runner.weight_updater.load_rejection.return_value = None
        runner.weight_updater.end_weight_update.return_value = None
        runner.weight_updater.update_weights_from_disk = self._load_from_disk
        runner.weight_updater.update_weights_from_ipc = lambda asked: self._load(asked.tensors)
        self.weight_updater = weight_updater.SchedulerWeightUpdaterManager(
            tp_worker=MagicMock(
                model_runner=runner, weight_update_runners=lambda: [("target", runner)]
            ),
            draft_worker=None,
            memory_saver_adapter=None,
            flush_cache=self.flush_cache,
            is_fully_idle=None,
            scheduler=MagicMock(),
        )
        self.check = check.StorageCheck(self, digest_weights)
        self.hooks = {declared: hook for declared, _, hook in self.check.hooks()}
        assert self.check.start()

    def _load_from_disk(self, path, *_, **__):
        with suppress(FileNotFoundError):
            loaded = load_file(Path(path, "model.safetensors"))
            self.model_config.model_path = path
            return self._load(loaded)
        return False, "no such checkpoint"

    def _load(self, loaded):
        for name, tensor in loaded.items():
            shares = tensor.chunk(self.spec.world_size)
            share = shares[self.spec.rank] if name == EXPERTS else tensor
            self.weights[name] = share.to(self.spec.device)
        return True, "loaded"

    def _forward(self, *args):
        self.forward_ct += 1
        super()._forward(*args)

    def flush_cache(self, empty_cache=True):
        if is_idle := not self.cache.transfers_in_flight():
            self.flush()
        self._call_hook(StorageScheduler.flush_cache, is_idle)
        return is_idle

    def update_from_disk(self, path, flush=True):
        asked = MagicMock(model_path=path, flush_cache=flush)
        return self.weight_updater.update_weights_from_disk(asked).success

    def update_from_ipc(self, norm, expert):
        self.weight_updater.update_weights_from_ipc(MagicMock(tensors=tensors(norm, expert)))

    def begin_session(self, norm, expert):
        self.weight_updater.begin_weight_update(MagicMock(selector="all"))
        self._load(tensors(norm, expert))

    def end_session(self):
        self.weight_updater.end_weight_update(None)

    def hits(self, prompt):
        """Its tokens that came from the store. Then its pages are there, and only there."""
        self.from_storage(prompt)
        ((_, served),) = self.ask([prompt])
        self.finish_storing()
        assert self.flush_cache()
        return served.from_host

    def has_one_author_after_update(self, path, host_pages):
        """The pages come with no forward pass, as a neighbour's do."""
        assert self.flush_cache()
        if host_pages:
            self.cache.full_kv_pool_host.alloc(256 * host_pages)
        self.update_from_disk(path, flush=False)
        self.check._names.name(self.check._names.version, True)
        return self.check.sole_author() is not None

    def hold_backups(self):
        controller, self._held = self.cache.cache_controller, []
        controller.backup_queue.put = self._held.append

    def release_backups(self):
        queue = self.cache.cache_controller.backup_queue
        del queue.put
        assert self._held
        for operation in self._held:
            queue.put(operation)
        self.finish_storing()

    def clear_store(self):
        assert self.cache.clear_storage_backend()

    def attach_again(self):
        assert self.cache.detach_storage_backend()[0]
        assert self.cache.attach_storage_backend("file")[0]

    def change_format(self, options):
        layout = self.pool.layout
        self.pool.layout = replace(layout, options=replace(layout.options, **options))

    def backend_seen_by_sglang(self):
        backend = self.cache.cache_controller.storage_backend
        return type(backend).__name__, backend.__class__.__module__

    def mark_with_pages(self):
        """As for a backend that we know nothing of."""
        check.marker_of = PageMarker

    def remove_from_mooncake(self, pattern):
        store = self.cache.cache_controller.storage_backend.store
        assert store.remove_by_regex(pattern, True) > 0
