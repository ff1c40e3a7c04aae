import pytest
import torch
from support.connectors import DEVICE

from sgl_dsv4_pools.pd.weights import digest_weights
from sgl_dsv4_pools.protocol.weights import weights_mismatch


@pytest.fixture
def weights():
    torch.manual_seed(0)
    layer = {
        "self_attn.wq_a.weight": torch.randn(256, 256).to(torch.float8_e4m3fn),
        "self_attn.wq_a.weight_scale_inv": torch.rand(2, 2),
        "self_attn.wkv.weight": torch.randn(128, 256).to(torch.float8_e4m3fn),
        "self_attn.wkv.weight_scale_inv": torch.rand(1, 2),
        "self_attn.compressor.ape": torch.randn(4, 64),
        "self_attn.kv_norm.weight": torch.randn(64).bfloat16(),
        "self_attn.wq_b.weight": torch.randn(64, 64),
    }
    return {f"model.layers.{at}.{name}": w.clone() for at in (3, 4) for name, w in layer.items()}


def digests(weights, device="cpu"):
    return digest_weights((name, weight.to(device)) for name, weight in weights.items())


@pytest.mark.parametrize("name", ["wkv.weight", "wkv.weight_scale_inv", "compressor.ape"])
def test_one_changed_value_is_refused_by_its_layer(weights, name):
    before = digests(weights)
    weights[f"model.layers.4.self_attn.{name}"].view(torch.uint8)[0, 0] ^= 1
    message = weights_mismatch(before, digests(weights))
    assert "in 1 of their layers: layer 4" in message
    assert "--dsv4-pools-disable weights-check" in message


@pytest.mark.parametrize("name", ["wk", "k_norm"])
def test_v41s_index_keys_count_where_both_sides_state_them(weights, name):
    unstated = digests(weights)
    keys = weights[f"model.layers.4.self_attn.indexer.{name}.weight"] = torch.randn(8).bfloat16()
    before = digests(weights)
    keys[0] += 1
    assert "layer 4" in weights_mismatch(before, digests(weights))
    assert weights_mismatch(before, unstated) is weights_mismatch(unstated, before) is None


def test_two_values_that_change_places_show(weights):
    before, gains = digests(weights), weights["model.layers.3.self_attn.kv_norm.weight"]
    gains[[0, 1]] = gains[[1, 0]]
    assert weights_mismatch(before, digests(weights))


def test_the_device_fusing_and_sharded_weights_do_not_count(weights):
    before = digests(weights)
    for layer in ("model.layers.3.self_attn", "model.layers.4.self_attn"):
        weights[f"{layer}.wq_b.weight"] = weights[f"{layer}.wq_b.weight"][:32]
        for part in ("weight", "weight_scale_inv"):
            parts = [weights.pop(f"{layer}.{name}.{part}") for name in ("wq_a", "wkv")]
            weights[f"{layer}.wqkv_a.{part}"] = torch.cat(parts)
    assert digests(weights, DEVICE) == before


def test_a_pipeline_stage_a_gpu_with_packed_scales_and_a_silent_peer_all_pair(weights):
    whole = digests(weights)
    stage = digests({name: weight for name, weight in weights.items() if ".4." in name})
    packed = digests({n: w.view(torch.int32) if "scale" in n else w for n, w in weights.items()})
    assert (set(stage), set(packed)) == ({"4", "4/values"}, {"3", "4"})
    for other in (stage, packed, {}):
        assert weights_mismatch(whole, other) is weights_mismatch(other, whole) is None
