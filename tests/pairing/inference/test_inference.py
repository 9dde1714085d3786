"""Inference explains many layouts in a few rules, and doubts every fault that it can see."""

import re
from functools import partial

import numpy as np
import pytest
from pairing import layouts as to
from pairing.layouts import changed, convnet, decoder, renamed, swapped

import tensormatch as tm
from tensormatch.pairing.maps import lines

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


def mlps(seed=0):
    return {key: value for key, value in biased(seed).items() if "mlp" in key or "norm" in key}


def matrices(seed=0):
    return {key: value for key, value in mlps(seed).items() if value.ndim == 2}


def ranks(count):
    return lambda tensors: to.on_ranks(to.shard(tensors, rank, count) for rank in range(count))


def each(pattern, change):
    return lambda tensors: changed(tensors, pattern, change)


def quarters(tensors):
    halves = (changed(tensors, "", lambda v, at=at: np.split(v, 2)[at]) for at in range(2))
    rows = to.on_ranks(halves, "x{}")
    return to.on_ranks(changed(rows, "", lambda v, at=at: np.split(v, 2, 1)[at]) for at in range(2))


def flat(tensors):
    by_layer = [[v.ravel() for key, v in tensors.items() if f"s.{i}." in key] for i in range(3)]
    return {f"layers.{i}.flat": np.concatenate(values) for i, values in enumerate(by_layer)}


def by_head(change):
    return lambda v: change(v.reshape(-1, to.HEAD, *v.shape[1:])).reshape(-1, *v.shape[1:])


def padded_heads(heads):
    return np.concatenate([heads, np.zeros_like(heads[:, :2])], 1)


def without(tensors, part):
    return {key: value for key, value in tensors.items() if part not in key}


def flat_ranks(tensors):
    """Two stages of two ranks each, which are numbered from 0 to 3."""
    pattern = r"rank_0(\d)\.decoder\.layers\.(\d)"

    def staged(found):
        stage, layer = divmod(int(found[2]), 2)
        return f"rank_{2 * stage + int(found[1]):02}.decoder.layers.{layer}"

    return renamed(to.megatron(tensors), {pattern: staged})


def tensorrt(tensors):
    return renamed(tensors, {"gate_proj": "fc", "up_proj": "gate", "down_proj": "proj"})


def keras_variables(tensors):
    leaves = ("weight", "bias", "running_mean", "running_var")
    return renamed(tensors, {f"{leaf}$": f"vars.{n}" for n, leaf in enumerate(leaves)})


LAYOUTS = {
    "TensorRT-LLM": (decoder, tensorrt),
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
    "padded heads": (biased, each("q_proj", by_head(padded_heads))),
    "partial rotary": (
        biased,
        each("[qk]_proj", by_head(lambda h: h[:, [0, 2, 1, 3, 4, 5, 6, 7]])),
    ),
    "repeated heads": (biased, each("[kv]_proj", by_head(lambda heads: heads.repeat(4, 0)))),
    "scaled queries": (biased, chain(each("q_proj", lambda v: v * to.BF16(0.3)), to.vllm)),
    "reordered gates": (
        matrices,
        each("up_proj", lambda v: v.reshape(4, -1)[[0, 3, 1, 2]].reshape(v.shape)),
    ),
    "scaled and tied": (partial(decoder, tied=True), chain(tie, to.gemma, to.flax)),
    "uneven ranks": (mlps, ranks(5)),
    "split both ways": (matrices, quarters),
    "tiles": (matrices, each("", lambda v: v.reshape(-1, 16, v.shape[1] // 16, 16).swapaxes(1, 2))),
    "reshaped": (matrices, each("", lambda v: v.reshape(v.shape[::-1]))),
    "flat": (matrices, flat),
    "Keras": (convnet, to.keras),
    "ResNet": (convnet, to.transformers_resnet),
    "flipped": (convnet, lambda t: changed(t, "conv", lambda v: v[..., ::-1, ::-1])),
}
REVERSIBLE = [
    *("vLLM", "grouped qkv", "alternating rows", "two ranks", "Meta", "Flax", "scanned Flax"),
    *("stacked and fused", "stacked experts", "pipeline", "from 1", "tied", "Keras", "ResNet"),
    *("expert parallel", "data parallel", "uneven ranks", "split both ways", "tiles", "flat"),
    *("TensorRT-LLM", "shared key heads"),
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
@pytest.mark.parametrize(
    "name", ["vLLM", "two ranks", "Meta, fused", "scanned Flax", "pipeline", "Gemma, stacked"]
)
def test_a_fault_in_one_layer_is_a_problem(name, fault):
    build, convert = LAYOUTS[name]
    assert not tm.infer_map(convert(FAULTS[fault](build())), build()).ok


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (to.grouped(biased()), to.vllm(biased())),
        (to.megatron(biased()), to.vllm(biased())),
        (ranks(2)(mlps()), ranks(4)(mlps())),
        (ranks(4)(mlps()), ranks(2)(mlps())),
        (ranks(2)(mlps()), ranks(3)(mlps())),
        (to.megatron(decoder(), ranks=4), to.megatron(decoder(), vocabulary=50)),
        (to.meta(decoder(layers=1)), decoder(layers=1)),
        (decoder()["lm_head.weight"].T, decoder()["lm_head.weight"]),
        ({"a{": np.arange(20) > 4, "n": 1}, {'b"\n': np.arange(20) > 4, "n": 1}),
    ],
    ids=[
        "regrouped",
        "fused to ranks",
        "4 to 2",
        "2 to 4",
        "3 to 2",
        "padded anew",
        "one layer",
        "lone",
        "odd keys",
    ],
)
def test_from_one_layout_to_another(actual, expected, tmp_path):
    assert_explained(actual, expected).save(tmp_path / "map.toml")
    tm.assert_equal(actual, expected, map=tmp_path / "map.toml")


@pytest.mark.parametrize(
    "values",
    [lambda v: np.clip(v * 200, -8, 7).astype(np.int8), lambda v: v * (abs(v) > 0.09)],
    ids=["4 bits", "sparse"],
)
def test_values_that_say_little(values):
    weights = changed(decoder(dtype=np.float32), "_proj", values)
    assert_explained(to.megatron(weights), weights)


@pytest.mark.parametrize("narrow", [np.float16, to.BF16])
def test_casts_need_the_option(narrow):
    weights = biased(dtype=np.float32)
    actual = changed(to.flax(to.gemma(weights)), "", lambda value: value.astype(narrow))
    assert_explained(actual, weights, check_dtype=False)
    (problem,) = tm.infer_map(actual, weights).problems
    assert "--ignore-dtype" in problem


def test_the_map_does_not_grow_with_depth_or_ranks():
    small, large = decoder(layers=2), decoder(layers=20)
    maps = tm.infer_map(to.megatron(small), small), tm.infer_map(to.megatron(large, 8), large)
    assert [len(found.map.rules) for found in maps if found] == [9, 9]


def test_ranks_that_count_stages_too_need_no_more_rules():
    assert len(assert_explained(flat_ranks(FOUR), FOUR).map.rules) == 9
    assert len(assert_explained(FOUR, flat_ranks(FOUR)).map.rules) == 12
    assert not tm.infer_map(flat_ranks(MIDDLE), FOUR)


def test_the_final_norm_is_no_rival_for_the_name_of_a_layers_norm():
    names = {r"model\.layers\.(\d)": r"h\1", r"input_layernorm\.": "qkv.norm_"}
    assert_explained(renamed(FOUR, names | {r"model\.norm": "final_layernorm"}), FOUR)


def test_only_about_one_layer_is_hashed(monkeypatch):
    hashed, hash_lines = [], lines.line_fingerprints
    monkeypatch.setattr(lines, "line_fingerprints", lambda *a: hashed.append(1) or hash_lines(*a))
    assert_explained(to.vllm(decoder(layers=20)), decoder(layers=20))
    assert 0 < len(hashed) < 20


def test_layers_of_two_kinds_get_their_own_rules():
    weights = {key: value for key, value in decoder(layers=4).items() if "0.mlp" not in key}
    weights |= to.drawn({"model.layers.0.moe.weight": (32, 64)}, seed=5)
    assert_explained(renamed(to.meta(weights), {r"([123])\.ffn_norm": r"\1.dense_norm"}), weights)


def test_a_tied_weight_may_be_saved_once_on_either_side():
    once = decoder(tied=True)
    assert_explained(to.meta(tie(once)), once)
    found = assert_explained(to.meta(once), tie(once))
    assert not tm.all_equal(
        to.meta(once), once | to.drawn({"lm_head.weight": (50, 64)}, 7), map=found
    )


FOUR, TWO = decoder(layers=4), decoder(layers=2)
MIDDLE = swapped(FOUR, "layers.1.", "layers.2.")
DOUBLED = {"x.copy": FOUR["model.layers.0.mlp.up_proj.weight"]}
SUSPECT = {
    "two layers": (to.meta(swapped(TWO, "layers.0.", "layers.1.")), TWO, "out of order"),
    "in a stack": (layers(MIDDLE), FOUR, "out of order"),
    "from a stack": (MIDDLE, layers(FOUR), "out of order"),
    "between stacks": (layers(swapped(FOUR, "1.input", "2.input")), layers(FOUR), "out of order"),
    "between stages": (to.pipeline(MIDDLE), FOUR, "out of order"),
    "no majority": (to.meta(swapped(TWO, "1.mlp.gate", "1.mlp.up")), TWO, "not made in the same"),
    "names": (to.meta(swapped(FOUR, "k_proj", "v_proj")), FOUR, "says value, but it holds"),
    "fused names": (to.vllm(swapped(FOUR, "gate_proj", "up_proj")), FOUR, "against its name"),
    "split names": (swapped(FOUR, "k_proj", "v_proj"), to.vllm(FOUR), "against its name"),
    "ends": (to.meta(swapped(FOUR, "model.embed_tokens", "lm_head")), FOUR, "say the opposite"),
    "two split layers": (swapped(TWO, "1.mlp.gate", "1.mlp.up"), to.grouped(TWO), "not made in"),
    "a lost replica": (without(to.megatron(FOUR), "rank_01.decoder.norm"), FOUR, "on 1 of the 2"),
    "twice": (to.vllm(FOUR) | DOUBLED, FOUR, "used twice"),
}


@pytest.mark.parametrize("name", SUSPECT)
def test_a_map_that_fits_a_fault_is_suspect_and_cannot_be_used(name):
    actual, expected, reason = SUSPECT[name]
    found = tm.infer_map(actual, expected)
    assert reason in found.problems[0]
    with pytest.raises(tm.Error, match="it is suspect"):
        tm.compare(actual, expected, map=found)


def test_the_majoritys_rule_is_printed_and_the_odd_layer_named():
    found = tm.infer_map(to.meta(FAULTS["k and v"](FOUR)), FOUR)
    assert str(found) == str(tm.infer_map(to.meta(FOUR), FOUR))
    assert (
        "layers.1.attention.wk.weight: it holds model.layers.1.self_attn.v_proj.weight, "
        "where the other layers' rule has model.layers.1.self_attn.k_proj.weight"
    ) in found.problems


def test_two_exchanged_layers_of_many_leave_the_rules_as_they_are():
    deep = decoder(layers=9)
    found = tm.infer_map(to.megatron(swapped(deep, "layers.5.", "layers.6.")), deep)
    assert not found and str(found) == str(tm.infer_map(to.megatron(deep), deep))


def local_experts(tensors):
    return renamed(
        tensors, {r"(.*experts)\.(\d)": lambda m: f"ep{int(m[2]) // 2}.{m[1]}.{int(m[2]) % 2}"}
    )


def swap(one, other):
    return lambda tensors: swapped(tensors, one, other)


HARD_TO_SEE = {
    "across two of four stages": (partial(decoder, layers=8), to.pipeline, swap("s.1.", "s.2.")),
    "experts across ranks": (mixture, to.expert_parallel, swap("experts.1.", "experts.2.")),
    "one layer's experts": (mixture, local_experts, swap("1.mlp.experts.1.", "1.mlp.experts.2.")),
    "norms of a stack": (decoder, layers, swap("0.input_layernorm", "0.post_attention_layernorm")),
    "a transpose in a stack": (decoder, layers, FAULTS["a transpose"]),
    "within a block": (convnet, to.transformers_resnet, swap("layer1.0.conv1", "layer1.0.conv2")),
    "height and width": (convnet, to.keras, each(r"2\.1\.conv1", lambda v: v.swapaxes(2, 3))),
    "mean and variance": (
        convnet,
        keras_variables,
        swap("2.1.bn1.running_mean", "2.1.bn1.running_var"),
    ),
}


@pytest.mark.parametrize("name", HARD_TO_SEE)
def test_a_fault_that_some_rule_could_describe_is_a_problem_both_ways(name):
    build, convert, fault = HARD_TO_SEE[name]
    assert_explained(convert(build()), build())
    assert not tm.infer_map(convert(fault(build())), build())
    assert_explained(build(), convert(build()))
    assert not tm.infer_map(fault(build()), convert(build()))


def test_a_stack_without_a_rule_gets_one_line_with_its_flaw():
    (problem,) = tm.infer_map(layers(FAULTS["a transpose"](FOUR)), FOUR).problems
    assert "o_proj.weight: its layers are not made alike" in problem


def test_ranks_that_share_a_key_head_must_agree_on_it():
    port = to.megatron(decoder(), ranks=4)
    found = assert_explained(decoder(), port)
    port = changed(port, r"rank_03.*\.1\..*query_key_value", flipped_bit)
    assert not tm.all_equal(decoder(), port, map=found) and not tm.infer_map(decoder(), port)


def test_lost_and_stray_tensors_are_problems_until_excluded():
    weights = to.untrained(biased())
    lost = "model.layers.1.self_attn.o_proj.bias"
    actual = to.vllm({key: value for key, value in weights.items() if key != lost})
    actual["stray"] = np.linspace(1, 2, 48)
    problems = tm.infer_map(actual, weights).problems
    assert [problem.split(":")[0] for problem in problems] == [lost, "stray"]
    assert_explained(actual, weights, exclude=[lost, "stray"])


def test_other_weights_get_no_rules():
    found = tm.infer_map(to.megatron(decoder(1)), decoder())
    assert not found and not found.map.rules


@pytest.mark.parametrize("convert", [to.megatron, to.meta, to.pipeline, layers])
def test_a_buffer_that_every_layer_repeats(convert):
    table = np.geomspace(1, 1e-4, 16, dtype=np.float32)
    weights = FOUR | {f"model.layers.{i}.norm.inv_freq": table for i in range(4)}
    assert_explained(convert(weights), weights)


@pytest.mark.parametrize("pair", [(0, 1), (1, 2), (0, 2), (1, 3)])
def test_modules_under_automatic_names_must_keep_their_order(pair):
    weights = {key: value for key, value in convnet().items() if re.match(r"layer1.*conv", key)}
    keys = list(weights)

    def convert(tensors):
        names = ["conv2d", "conv2d_1", "conv2d_2", "conv2d_3"]
        return {f"{name}/kernel": tensors[key] for name, key in zip(names, keys, strict=True)}

    faulty = convert(swapped(weights, *(keys[at] for at in pair)))
    assert tm.infer_map(convert(weights), weights) and tm.infer_map(weights, convert(weights))
    assert not tm.infer_map(faulty, weights) and not tm.infer_map(weights, faulty)


rotary = by_head(lambda heads: heads[:, [0, 4, 1, 5, 2, 6, 3, 7]])


def doubled(value):
    return value + value


def reshaped(value):
    return value.reshape(value.shape[::-1])


def kernels(tensors):
    return renamed(tensors, {r"proj\.weight": "proj.kernel"})


def square_attention():
    return without(without(decoder(), "k_proj"), "v_proj")


def twice(part, count):
    """Every layer or expert once more, under the next numbers."""
    later = {rf"{part}\.(\d)": lambda found: f"{part}.{int(found[1]) + count}"}
    return lambda tensors: tensors | renamed(tensors, later)


@pytest.mark.parametrize(
    ("build", "convert", "reason"),
    [
        (decoder, each("embed", lambda v: np.concatenate([v, v])), "repeats the values"),
        (decoder, each("q_proj", lambda v: v.repeat(2, 0)), "repeats the values"),
        (partial(decoder, layers=2), twice("layers", 2), "2 layers hold"),
        (mixture, twice("experts", to.EXPERTS), "2 experts hold"),
        (decoder, each("lm_head", lambda v: np.roll(v, 1, 0)), "out of order"),
        (decoder, each("embed", lambda v: np.concatenate([0 * v[:8], v])), "padding comes before"),
        (biased, each("[qk]_proj.weight", rotary), "are permuted, but not"),
        (decoder, each("q_proj", rotary), "are permuted, but not"),
        (biased, each("q_proj.weight", doubled), "is scaled, but not"),
        (biased, each("q_proj.bias", doubled), "is scaled, but not"),
        (decoder, each("([kv]|gate|up|down)_proj", np.transpose), "square and left as it is"),
        (square_attention, chain(each("mlp", np.transpose), kernels), "square and left as it is"),
        (decoder, chain(each("gate|up", np.transpose), each("down", reshaped)), "only reshaped"),
    ],
)
def test_some_faults_show_though_every_layer_has_them(build, convert, reason):
    assert reason in " ".join(tm.infer_map(convert(build()), build()).problems)


@pytest.mark.parametrize(
    ("build", "convert"),
    [
        (decoder, each("lm_head", doubled)),
        (partial(decoder, dtype=np.float32), each("layernorm", lambda v: v + 1)),
        (biased, each("[qkv]_proj.weight", doubled)),
        (biased, each("(o|down)_proj.bias", lambda v: v / to.BF16(2))),
        (lambda: to.untrained(biased()), each("q_proj.weight", doubled)),
        (square_attention, each("mlp", np.transpose)),
        (decoder, each("down_proj", np.transpose)),
        (lambda: changed(decoder(), "[qo]_proj", lambda v: v + v.T), each("_proj", np.transpose)),
        (decoder, chain(each("_proj", np.transpose), each("[qk]_proj", lambda v: rotary(v.T).T))),
    ],
    ids=[
        "a logit scale",
        "a final norm of another kind",
        "a scale of the input",
        "a bias that ranks add up",
        "a bias of zeros",
        "Conv1D in the MLP alone",
        "one matrix for a sparse kernel",
        "symmetric matrices",
        "transposed and permuted",
    ],
)
def test_a_step_that_only_some_tensors_need_is_not_suspect(build, convert):
    assert_explained(convert(build()), build())


@pytest.mark.parametrize(
    "fault",
    [
        each(r"rank_02.*down_proj", np.transpose),
        each(r"rank_02.*up_proj", lambda v: np.roll(v, len(v) // 2, 0)),
        each(r"rank_02.*up_proj", lambda v: v.reshape(2, -1, 64).swapaxes(0, 1).reshape(v.shape)),
        each(r"rank_03.*up_proj", lambda v: v[::-1]),
        each(r"rank_00.*up_proj", lambda v: v + v),
    ],
)
def test_one_rank_that_is_made_otherwise_in_every_layer(fault):
    assert not tm.infer_map(fault(ranks(4)(matrices())), matrices())


@pytest.mark.parametrize("change", [np.transpose, to.padded(24)])
@pytest.mark.parametrize("convert", [to.meta, to.pipeline])
def test_one_layer_that_gets_another_shape(convert, change):
    assert not tm.infer_map(convert(changed(FOUR, r"2\.self_attn\.v_proj", change)), FOUR)
