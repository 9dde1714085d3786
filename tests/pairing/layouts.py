"""Small models, and converters to other frameworks' layouts, for the tests of maps."""

import re

import ml_dtypes
import numpy as np

BF16 = ml_dtypes.bfloat16
HIDDEN, HEAD, KV_HEADS, MLP, VOCABULARY, EXPERTS = 64, 8, 2, 96, 50, 4


def drawn(shapes, seed=0, dtype=BF16):
    """Norms near 1 and everything else near 0, as after training."""
    generator = np.random.default_rng(seed)
    return {
        key: generator.normal("norm.weight" in key, 0.05, shape).astype(dtype)
        for key, shape in shapes.items()
    }


def decoder(seed=0, layers=3, dtype=BF16, bias=False, tied=False, experts=0):
    outputs = {"q": HIDDEN, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD, "o": HIDDEN}
    linears = {f"self_attn.{name}_proj": (size, HIDDEN) for name, size in outputs.items()}
    for mlp in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        linears |= {f"{mlp}.{name}_proj": (MLP, HIDDEN) for name in ("gate", "up")}
        linears[f"{mlp}.down_proj"] = HIDDEN, MLP
    layer = {f"{name}.weight": shape for name, shape in linears.items()}
    layer |= {f"{name}.bias": shape[:1] for name, shape in linears.items() if bias}
    layer |= {f"{name}_layernorm.weight": (HIDDEN,) for name in ("input", "post_attention")}
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "model.norm.weight": (HIDDEN,)}
    shapes |= {
        f"model.layers.{i}.{key}": size for i in range(layers) for key, size in layer.items()
    }
    return drawn(shapes | ({} if tied else {"lm_head.weight": (VOCABULARY, HIDDEN)}), seed, dtype)


def untrained(tensors):
    """The same model with norms of ones, biases of zeros and a padding token."""
    tensors = {key: value.copy() for key, value in tensors.items()}
    for key, value in tensors.items():
        if value.ndim == 1:
            value[...] = key.endswith("weight")
        elif "embed" in key:
            value[0] = 0
    return tensors


def convnet(seed=0, dtype=np.float32):
    shapes = {"conv1.weight": (8, 3, 5, 5), "fc.weight": (10, 16 * 2 * 2), "fc.bias": (10,)}
    for stage, width in ((1, 8), (2, 16)):
        for block, half in np.ndindex(2, 2):
            prefix = f"layer{stage}.{block}"
            shapes[f"{prefix}.conv{half + 1}.weight"] = width, width, 3, 3
            for leaf in ("weight", "bias", "running_mean", "running_var"):
                shapes[f"{prefix}.bn{half + 1}.{leaf}"] = (width,)
    tensors = drawn(shapes, seed, dtype)
    counted = [key.replace("running_var", "steps") for key in tensors if "running_var" in key]
    return tensors | {key: np.array(1000) for key in counted}


def renamed(tensors, renames):
    def rename(key):
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): value for key, value in tensors.items()}


def changed(tensors, pattern, change):
    return {key: change(v) if re.search(pattern, key) else v for key, v in tensors.items()}


def swapped(tensors, one, other):
    keys = {key: key.replace(one, other) for key in tensors if one in key}
    keys |= {new: old for old, new in keys.items()}
    return {key: tensors[keys.get(key, key)] for key in tensors}


def fused(tensors, parts, name, groups=1):
    """``parts`` of each layer as one tensor ``name``, their rows taking turns in ``groups``."""
    result = {key: v for key, v in tensors.items() if not any(part in key for part in parts)}
    for key in (key for key in tensors if parts[0] in key):
        inner = tensors[key].shape[1:]
        pieces = [
            tensors[key.replace(parts[0], part)].reshape(groups, -1, *inner) for part in parts
        ]
        result[key.replace(parts[0], name)] = np.concatenate(pieces, 1).reshape(-1, *inner)
    return result


def stacked(tensors, word):
    stacks = {}
    for key, value in tensors.items():
        stacks.setdefault(re.sub(rf"{word}\.\d+", word, key), []).append(value)
    return {key: np.stack(each) if key not in tensors else each[0] for key, each in stacks.items()}


def padded(rows):
    return lambda value: np.pad(value, [(0, rows - len(value))] + [(0, 0)] * (value.ndim - 1))


def on_ranks(shards, name="rank_{:02}"):
    return {
        f"{name.format(n)}.{key}": v for n, each in enumerate(shards) for key, v in each.items()
    }


def shard(tensors, rank, ranks):
    def split(key, value):
        if re.search(r"(o|down)_proj\.weight", key):
            return np.array_split(value, ranks, 1)[rank]
        if re.search(r"[kv]_proj", key) and ranks > KV_HEADS:
            return np.split(value, KV_HEADS)[rank * KV_HEADS // ranks]
        return value if re.search("norm|(o|down)_proj", key) else np.array_split(value, ranks)[rank]

    return {key: split(key, value) for key, value in tensors.items()}


QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def vllm(tensors):
    return fused(fused(tensors, QKV, "qkv_proj"), GATE_UP, "gate_up_proj")


def grouped(tensors, groups=KV_HEADS):
    tensors = fused(fused(tensors, QKV, "query_key_value", groups), GATE_UP, "fc1")
    return renamed(tensors, {"^model": "decoder"})


def megatron(tensors, ranks=2, vocabulary=64):
    tensors = changed(tensors, "embed|lm_head", padded(vocabulary))
    groups = max(KV_HEADS // ranks, 1)
    return on_ranks(grouped(shard(tensors, rank, ranks), groups) for rank in range(ranks))


def rotary(value):
    return value.reshape(-1, 2, HEAD // 2, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)


META_NAMES = {
    r"^model\.": "",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "ffn.w1",
    "mlp.down_proj": "ffn.w2",
    "mlp.up_proj": "ffn.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "lm_head": "output",
}


def meta(tensors):
    return renamed(changed(tensors, "[qk]_proj", rotary), META_NAMES)


def flax(tensors):
    tensors = changed(tensors, "_proj|lm_head", np.transpose)
    tensors = changed(tensors, "[qkv]_proj", lambda v: v.reshape(*v.shape[:-1], -1, HEAD))
    tensors = changed(tensors, r"o_proj\.weight", lambda v: v.reshape(-1, HEAD, HIDDEN))
    names = {r"norm\.weight": "norm.scale", "weight": "kernel", "^model": "params"}
    return renamed(tensors, names | {"gate_proj": "wi_0", "up_proj": "wi_1", r"\.": "/"})


def pipeline(tensors, each=2):
    def staged(found):
        stage, layer = divmod(int(found[1]), each)
        return f"stage{stage}.layers.{layer}"

    return renamed(tensors, {r"model\.layers\.(\d+)": staged})


def expert_parallel(tensors):
    def local(rank):
        numbers = {rf"experts\.{2 * rank + n}\.": f"local.{n}." for n in range(2)}
        return stacked(
            {k: v for k, v in renamed(tensors, numbers).items() if "experts" not in k}, "local"
        )

    return on_ranks(map(local, range(EXPERTS // 2)))


def gemma(tensors):
    def wide(change):
        return lambda value: change(value.astype(np.float32)).astype(value.dtype)

    tensors = changed(tensors, "norm", wide(lambda value: value + 1))
    return changed(tensors, "embed", wide(lambda value: value * np.float32(np.sqrt(50))))


def keras(tensors):
    tensors = changed(tensors, "conv", lambda value: value.transpose(2, 3, 1, 0))
    channels_last = lambda v: v.reshape(10, 16, 2, 2).transpose(2, 3, 1, 0).reshape(-1, 10)  # noqa: E731
    tensors = changed(tensors, r"fc\.weight", channels_last)
    names = {r"(bn\d)\.weight": r"\1.gamma", r"(bn\d)\.bias": r"\1.beta", "weight": "kernel"}
    return renamed(tensors, names | {"running": "moving"})


def transformers_resnet(tensors):
    names = {r"layer(\d)\.": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers."}
    names |= {r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution"}
    names |= {r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization"}
    return renamed(tensors, names | {"^conv1": "embedder.convolution", "^fc": "classifier.1"})
