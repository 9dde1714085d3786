"""Inference explains many layouts in a few rules, and doubts every fault that it can see."""

from functools import partial

import numpy as np
import pytest
from pairing import layouts as to
from pairing.layouts import changed, convnet, decoder, renamed, swapped

import tensormatch as tm

biased = partial(decoder, bias=True)
mixture = partial(decoder, experts=to.EXPERTS)


def chain(*converters):
    def convert(tensors):
        for converter in converters:
            tensors = converter(tensors)
        return tensors

    return convert


def layers(tensors):
    return to.stacked(tensors, "layers")


def experts(tensors):
    return to.stacked(tensors, "experts")


def tie(tensors):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}


def uneven_ranks(tensors):
    return to.on_ranks(to.shard(tensors, rank, 2) for rank in range(2))


LAYOUTS = {
    "vLLM": (biased, to.vllm),
    "grouped qkv": (biased, to.grouped),
    "alternating rows": (biased, lambda t: to.fused(t, to.GATE_UP, "gate_up", to.MLP)),
    "two ranks": (biased, to.megatron),
    "shared key heads": (biased, partial(to.megatron, ranks=4)),
    "a rank of padding": (decoder, partial(to.megatron, vocabulary=128)),
    "data parallel": (decoder, lambda t: to.on_ranks([to.vllm(t)] * 2, "dp{}")),
    "Meta": (biased, to.meta),
    "Meta, fused": (biased, lambda t: to.fused(to.meta(t), ("wq", "wk", "wv"), "wqkv")),
    "Flax": (biased, to.flax),
    "scanned Flax": (biased, lambda t: to.stacked(renamed(to.flax(t), {"/": "."}), "layers")),
    "stacked and fused": (biased, chain(to.grouped, layers)),
    "stacked experts": (mixture, chain(to.vllm, experts)),
    "stacked experts and layers": (mixture, chain(experts, layers)),
    "expert parallel": (mixture, to.expert_parallel),
    "pipeline": (partial(decoder, layers=4), to.pipeline),
    "from 1": (decoder, lambda t: renamed(t, {r"layers\.(\d)": lambda m: f"h{int(m[1]) + 1}"})),
    "tied": (partial(decoder, tied=True), chain(tie, to.megatron)),
    "Gemma": (decoder, chain(to.gemma, to.megatron)),
    "Gemma, stacked": (decoder, chain(to.gemma, layers)),
    "padded heads": (
        biased,
        lambda t: changed(
            t,
            "q_proj",
            lambda v: np.concatenate(
                [h for head in np.split(v, 8) for h in (head, np.zeros_like(head[:2]))]
            ),
        ),
    ),
    "Keras": (convnet, to.keras),
    "ResNet": (convnet, to.transformers_resnet),
    "flipped": (convnet, lambda t: changed(t, "conv", lambda v: v[..., ::-1, ::-1])),
}
REVERSIBLE = [
    *("vLLM", "grouped qkv", "alternating rows", "two ranks", "Meta", "Flax", "scanned Flax"),
    *("stacked and fused", "stacked experts", "pipeline", "from 1", "tied", "Keras", "ResNet"),
]


def assert_explained(actual, expected, **options):
    found = tm.infer_map(actual, expected, **options)
    assert found.problems == [], str(found)
    assert len(found.map.rules) <= 20 and len(str(found)) < 4096, str(found)
    return found


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_saved_map_holds_for_other_weights(name, tmp_path):
    build, convert = LAYOUTS[name]
    assert_explained(convert(build()), build()).save(tmp_path / "map.toml")
    tm.assert_equal(convert(build(1)), build(1), map=tmp_path / "map.toml")


@pytest.mark.parametrize("name", REVERSIBLE)
def test_the_way_back(name):
    build, convert = LAYOUTS[name]
    found = assert_explained(build(), convert(build()))
    tm.assert_equal(build(1), convert(build(1)), map=found)


@pytest.mark.parametrize("name", LAYOUTS)
def test_constants_follow_their_neighbors(name):
    build, convert = LAYOUTS[name]
    assert_explained(convert(to.untrained(build())), to.untrained(build()))


def flipped_bit(value):
    value = value.copy()
    value.reshape(-1).view(np.uint8)[-value.itemsize] ^= 1
    return value


FAULTS = {
    "k and v": lambda t: swapped(t, "1.self_attn.k_proj", "1.self_attn.v_proj"),
    "two layers": lambda t: swapped(t, "layers.0.", "layers.1."),
    "two norms": lambda t: swapped(t, "2.input_layernorm", "2.post_attention_layernorm"),
    "a bit": lambda t: changed(t, r"0\.self_attn\.o_proj\.weight", flipped_bit),
    "a bit of the embedding": lambda t: changed(t, "embed", flipped_bit),
    "a transpose": lambda t: changed(t, r"2\.self_attn\.o_proj\.weight", np.transpose),
    "a scale": lambda t: changed(t, r"1\.self_attn\.q_proj\.weight", lambda v: v + v),
    "zeros": lambda t: changed(t, r"2\.self_attn\.v_proj\.weight", np.zeros_like),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", [n for n, (build, _) in LAYOUTS.items() if build is not convnet])
def test_a_fault_in_one_layer_is_a_problem(name, fault):
    build, convert = LAYOUTS[name]
    assert not tm.infer_map(convert(FAULTS[fault](build())), build()).ok
