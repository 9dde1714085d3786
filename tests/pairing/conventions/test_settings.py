import json
import random
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
import transformers
from formats.writers import write_onnx
from pairing.conventions.models import LLAMA, diff, failures, write_folder, write_model
from safetensors.numpy import save_file

import tensormatch as tm
from tensormatch.cli import main

OLD = {key: value for key, value in LLAMA.items() if key != "rope_parameters"}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
GEMMA_ROPE = {
    "full_attention": {"rope_theta": 1e6, "rope_type": "linear", "factor": 8.0},
    "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
}
OLD_GEMMA_ROPE = {"rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 8}}


def differing(actual, expected, **options):
    paths = failures(write_folder("a", actual), write_folder("e", expected), **options)
    return {path.removeprefix("config.") for path in paths}


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (OLD | {"rope_theta": 10000, "rope_scaling": None}, LLAMA),
        (
            {"rope_theta": 1e4, "rope_scaling": {"type": "yarn", **YARN}},
            {"rope_parameters": {"rope_theta": 1e4, "rope_type": "yarn", **YARN}},
        ),
        (OLD_GEMMA_ROPE | {"rope_local_base_freq": 1e4}, {"rope_parameters": GEMMA_ROPE}),
        ({"model_type": "llava", "text_config": LLAMA}, LLAMA),
        ({"model_type": "qwen2_vl"}, {"text_config": {"model_type": "qwen2_vl_text"}}),
        ({"n_head": 4, "activation_function": "swish"}, LLAMA),
        ({"sliding_window": 4096, "use_sliding_window": False}, {"sliding_window": None}),
        ({"head_dim": None, "use_bias": None}, {"head_dim": 8, "use_bias": False}),
        ({"rms_norm_eps": float(np.float32(1e-6))}, LLAMA),
        ({"limit": [0, {"__float__": "Infinity"}]}, {"limit": [0.0, float("inf")]}),
        ({"pooling_mode_mean_tokens": True}, {"pooling_mode": "mean"}),
        ({"no_repeat_ngram_size": 3}, {"no_repeat_ngram_size": 0}),
        ({"quantization": {"bits": 4}}, {"quantization": {"bits": 8}}),
        ({"eos_token_id": [2], "pad_token_id": None}, {"eos_token_id": 2, "pad_token_id": 0}),
        ({"eos_token_id": [1, 9]}, {"eos_token_id": [1, 9], "text_config": {"eos_token_id": 1}}),
        ({"backbone_config": None, "size": 2}, {"backbone_config": {"a": 1}, "size": {"side": 2}}),
        *[
            ({"text_config": {key: 1}, key: 1}, {"text_config": {key: 2}, key: 2})
            for key in ("torch_dtype", "_name_or_path", "attention_dropout")
        ],
    ],
)
def test_other_spellings_and_bookkeeping_pass(actual, expected):
    assert not differing(actual, expected) | differing(expected, actual)


@pytest.mark.parametrize(
    ("actual", "expected", "names"),
    [
        (OLD | {"rope_theta": 5e5}, LLAMA, {"rope_parameters.rope_theta"}),
        ({"rope_theta": 1e4}, {"rope_scaling": {"type": "yarn", **YARN}}, {"rope_scaling.type"}),
        (
            OLD_GEMMA_ROPE | {"rope_local_base_freq": 1e6},
            {"rope_parameters": GEMMA_ROPE},
            {"rope_parameters.sliding_attention.rope_theta"},
        ),
        (LLAMA | {"rope_theta": 1.0}, LLAMA | {"rope_theta": 1e4}, {"rope_theta"}),
        ({"text_config": LLAMA | {"hidden_act": "gelu"}}, LLAMA, {"hidden_act"}),
        ({"n_head": 8}, {"text_config": LLAMA}, {"text_config.num_attention_heads"}),
        (
            {"vision_config": {"layer_norm_eps": 1e-5}, "layer_norm_eps": 1e-6},
            {"vision_config": {"layer_norm_eps": 1e-6}, "layer_norm_eps": 1e-6},
            {"vision_config.layer_norm_eps"},
        ),
        ({"rope_scaling": None}, {"rope_scaling": {"type": "linear"}}, {"rope_scaling.type"}),
        ({"sliding_window": None}, {"sliding_window": 4096}, {"sliding_window"}),
        (
            {"sliding_window_pattern": 2, "num_hidden_layers": 2},
            {"layer_types": ["sliding_attention"] * 2},
            {"layer_types"},
        ),
        ({"pooling_mode_cls_token": True}, {"pooling_mode": "mean"}, {"pooling_mode"}),
        ({"_out_indices": [1]}, {"_out_indices": [2]}, {"_out_indices"}),
        ({"ps_version": "v1"}, {"ps_version": "v2"}, {"ps_version"}),
        ({"a_new_setting": [1, 2]}, {"a_new_setting": [1, 3]}, {"a_new_setting"}),
        ({"primes": [2**24 + 1]}, {"primes": [2**24]}, {"primes"}),
        ({"eos_token_id": 2}, {"eos_token_id": [2, 7]}, {"eos_token_id"}),
        ({"pad_token_id": 0}, {"pad_token_id": 1}, {"pad_token_id"}),
        ({"pruned_heads": {}}, {"pruned_heads": {"0": [1]}}, {"pruned_heads"}),
        ({"alpha_pattern": {"v": 1}}, {"alpha_pattern": {"v": 1, "q": 4}}, {"alpha_pattern"}),
        ({"norm": None}, {"norm": {"eps": 0.1}}, {"norm"}),
        (OLD, OLD | {"rope_scaling": {"type": "linear"}}, {"rope_scaling.type"}),
        ({"vocab_size": 2**24 + 1}, {"vocab_size": 2**24}, {"vocab_size"}),
    ],
)
def test_a_different_setting_fails_by_name(actual, expected, names):
    assert differing(actual, expected) == names
    assert len(differing(expected, actual)) == len(names)


@pytest.mark.parametrize(
    ("kind", "old"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 500}),
        ("gemma3_text", OLD_GEMMA_ROPE | {"rope_local_base_freq": 2e4}),
        ("qwen2", {"sliding_window": 4096, "use_sliding_window": False, "rope_theta": 1e6}),
    ],
)
def test_a_config_that_transformers_has_saved_again(kind, old):
    saved = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(old)))
    new = json.loads(saved.to_json_string())
    assert not differing(old, new)
    for key, value in old.items():
        if type(value) in (int, float) and key != "sliding_window":
            assert differing(old | {key: value * 2}, new), key


def test_the_report_and_the_command(capsys):
    write_folder("a", OLD | {"rope_theta": 5e5}), write_folder("e", LLAMA)
    assert main(["diff", "a", "e"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "1 setting differs, and the tensors match"
    assert lines[1].endswith("500000.0 (from rope_theta), expected 10000.0")
    for name in ("config.rope_parameters.rope_theta", "config", "*rope*", "rope_theta"):
        assert main(["diff", "a", "e", "--exclude", name]) == 0
    assert main(["diff", "a", "e", "--include", "w"]) == 0
    assert main(["diff", "a", "e", "--close", "--ignore-missing"]) == 1
    assert "config.rope_parameters.rope_theta" in diff("a", "e").to_html()
    assert "9 settings match" in str(diff("e", "e"))


def test_settings_alone_are_no_match():
    write_folder("a", LLAMA, {"v": np.ones(2)}), write_folder("e", LLAMA)
    with pytest.raises(tm.Error, match="nothing to compare"):
        diff("a", "e", ignore_missing=True, ignore_unexpected=True)


def test_models_in_subfolders_and_containers():
    write_folder("a/unet", {"act_fn": "gelu"}), write_folder("e/unet", {"act_fn": "silu"})
    assert failures("a", "e") == {"unet.config.act_fn"}
    assert failures([tm.load("a/unet")], [tm.load("e/unet")]) == {"0.config.act_fn"}


def test_a_config_from_an_editor_on_windows():
    write_folder("a", {}), write_folder("e", LLAMA)
    text = json.dumps(LLAMA | {"hidden_act": "gelu"}, indent=2)
    Path("a/config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert failures("a", "e") == {"config.hidden_act"}


@pytest.mark.parametrize("text", ['{"a": 1,}', '{"a": 1, "a": 2}', "[]"])
def test_a_damaged_config_is_an_error_until_it_is_excluded(text):
    write_folder("a", {}), write_folder("e", LLAMA)
    Path("a/config.json").write_text(text)
    with pytest.raises(tm.Error, match=r"config\.json"):
        diff("a", "e")
    assert diff("a", "e", exclude="config").ok


GGUF_SETTINGS = {
    "context_length": 64,
    "attention.head_count": 4,
    "attention.head_count_kv": [0, 2],
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.key_length": 8,
    "attention.value_length": 8,
    "rope.dimension_count": 8,
}


def against_gguf(settings, config, architecture="llama"):
    write_model("a.gguf", architecture, {"w": np.arange(4.0)}, GGUF_SETTINGS | settings)
    write_folder("e", LLAMA | {"head_dim": 8} | config)
    assert failures("a.gguf", "e") == failures("e", "a.gguf")
    return {path.removeprefix("config.") for path in failures("a.gguf", "e")}


@pytest.mark.parametrize(
    ("settings", "config", "names"),
    [
        ({}, {}, set()),
        ({"attention.head_count": 0}, {}, {"num_attention_heads"}),
        ({"attention.value_length": 16}, {}, {"head_dim"}),
        ({"attention.head_count_kv": [0, 4]}, {}, {"num_key_value_heads"}),
        ({}, {"partial_rotary_factor": 0.5}, {"rope.dimension_count"}),
        ({}, {"hidden_act": "gelu"}, {"hidden_act"}),
        ({}, {"rope_parameters": {"rope_theta": 5e5}}, {"rope_parameters.rope_theta"}),
        ({}, {"rope_parameters": {"rope_type": "yarn", **YARN}}, {"rope.scaling.type"}),
        ({"rope.scaling.type": "linear"}, {}, {"rope.scaling.type"}),
        (
            {"rope.scaling.type": "yarn"},
            {"rope_parameters": {"rope_type": "yarn", **YARN}},
            {"rope_parameters.factor"},
        ),
        ({"block_count": 2, "nextn_predict_layers": 1}, {}, set()),
    ],
)
def test_gguf_against_a_config(settings, config, names):
    assert against_gguf(settings, config) == names


def test_a_file_that_holds_only_weights_implies_no_settings():
    write_model("a.gguf", "llama", {"w": np.arange(4.0)})
    assert diff("a.gguf", write_folder("e", {"rope_theta": 5e5})).ok


def test_placeholders_are_not_compared():
    assert not against_gguf({"attention.head_count": 0}, {"model_type": "mamba"}, "mamba")


def test_an_architecture_with_other_steps_than_the_model_needs():
    assert against_gguf({}, {}, "qwen2") == {"model_type"}
    assert not against_gguf({}, {}, "mistral3")


def test_gguf_against_gguf():
    for name, base in (("a.gguf", 1e4), ("e.gguf", 1e6)):
        write_model(name, "any", {"w": np.arange(4.0)}, {"rope.freq_base": base})
    assert failures("a.gguf", "e.gguf") == {"config.any.rope.freq_base"}


def test_the_settings_of_each_gguf_file_in_a_folder():
    for folder, base in (("a", 1e4), ("e", 1e6)):
        Path(folder).mkdir()
        write_model(f"{folder}/text.gguf", "any", {"w": np.arange(4.0)}, {"rope.freq_base": base})
        write_model(f"{folder}/mmproj.gguf", "clip", {"w": np.arange(4.0)})
    assert failures("a", "e") == {"text.config.any.rope.freq_base"} and diff("e", "e").ok


def test_any_config_gives_a_report():
    keys = [*LLAMA, "head_dim", "layer_types", "rope_scaling", "sliding_window_pattern", "factor"]
    keys += ["vision_config", "long_factor", "rope_type", "mrope_section", "expand", "rope_theta"]
    generator = random.Random(0)

    def anything(depth):
        if depth < 3 and generator.random() < 0.3 + (depth == 0):
            return {key: anything(depth + 1) for key in generator.sample(keys, 9)}
        odd = [None, True, "llama3", "longrope", [], [[1]], [2, "a"], -1, 0, 10**400, float("nan")]
        return generator.choice([*odd, 2, 4, 0.5, float("inf")])

    query = np.arange(64, dtype=np.float32).reshape(8, 8)
    write_model("a.gguf", "llama", {"blk.0.attn_q.weight": query}, GGUF_SETTINGS)
    for _ in range(150):
        write_folder("e", anything(0), {"model.layers.0.self_attn.q_proj.weight": query})
        assert tm.compare(tm.load("e"), tm.load("e")).ok
        assert tm.compare(tm.load("a.gguf"), tm.load("e")).entries


LATENT = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12, "kv_lora_rank": 32}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
HEADS = "attention.head_count_kv", "attention.key_length", "attention.value_length"


@pytest.mark.parametrize(
    ("architecture", "config", "fixed", "settings"),
    [
        ("deepseek2", LATENT | {"n_kv_heads": 4}, {}, dict(zip(HEADS, (4, 24, 12), strict=True))),
        (
            "deepseek2",
            LATENT | {"n_kv_heads": 4},
            {"attention.key_length_mla": 24},
            dict(zip(HEADS, (1, 40, 32), strict=True)),
        ),
        ("glm4moe", {"n_group": 1}, {}, {"expert_gating_func": 2}),
        ("olmo", {"clip_qkv": 8}, {}, {"attention.layer_norm_epsilon": 1e-5}),
        ("granitehybrid", {"model_type": "bamba"}, {}, {"rope.scaling.finetuned": True}),
        ("granitehybrid", {"attn_rotary_emb": 4}, {}, {"rope.dimension_count": 4}),
        ("qwen3next", HYBRID, {}, {"full_attention_interval": 2}),
        (
            "qwen35",
            HYBRID,
            {"block_count": 3, "nextn_predict_layers": 1, "full_attention_interval": 4},
            {
                "attention.recurrent_layers": [True, False, False],
                "rope.dimension_sections": [11, 11, 10, 0],
            },
        ),
        (
            "modern-bert",
            {"global_attn_every_n_layers": 3, "num_hidden_layers": 4},
            {},
            {"attention.sliding_window_pattern": 3},
        ),
    ],
)
def test_settings_that_the_converter_derives(architecture, config, fixed, settings):
    def fails(settings):
        write_model("a.gguf", architecture, {"w": np.arange(4.0)}, fixed | settings)
        return not diff("a.gguf", write_folder("e", config)).ok

    assert not fails(settings)
    for key, value in settings.items():
        changed = value[::-1] if isinstance(value, list) else type(value)(0)
        assert fails(settings | {key: changed}), key


def test_modern_berts_period_starts_with_full_attention():
    old = {"global_attn_every_n_layers": 2, "num_hidden_layers": 2}
    kinds = ["full_attention", "sliding_attention"]
    assert not differing(old, {"layer_types": kinds})
    assert differing(old, {"layer_types": kinds[::-1]}) == {"layer_types"}


def beside_weights(name, actual, expected, config=True):
    """The settings that differ in two files called ``name``, given as text or as JSON's values."""
    for folder, stated in (("a", actual), ("e", expected)):
        tm.save({"w": np.ones(2)}, f"{folder}/model.safetensors")
        if config:
            Path(folder, "config.json").write_text("{}")
        Path(folder, name).parent.mkdir(exist_ok=True)
        text = stated if isinstance(stated, str) else json.dumps(stated)
        Path(folder, name).write_bytes(text.encode())
    return {path.rpartition(Path(name).suffix + ".")[2] for path in failures("a", "e")}


PREPROCESSOR, ADAPTER = "preprocessor_config.json", "adapter_config.json"
SQUARE = {"height": 224, "width": 224}


@pytest.mark.parametrize("config", [True, False])
@pytest.mark.parametrize(
    ("name", "actual", "expected", "key"),
    [
        (PREPROCESSOR, {"image_mean": [0.5, 0.4]}, {"image_mean": [0.5, 0.5]}, "image_mean"),
        (PREPROCESSOR, {"do_normalize": True}, {"do_normalize": False}, "do_normalize"),
        (PREPROCESSOR, {"size": 256}, {"size": {"shortest_edge": 224}}, "size.shortest_edge"),
        (PREPROCESSOR, {"size": SQUARE}, {"size": {"shortest_edge": 224}}, "size.sides"),
        ("adapter_config.json", {"lora_alpha": 8}, {"lora_alpha": 16}, "lora_alpha"),
        ("generation_config.json", {"eos_token_id": 2}, {"eos_token_id": [2, 7]}, "eos_token_id"),
        ("scheduler/scheduler_config.json", {"beta_end": 0.1}, {"beta_end": 0.2}, "beta_end"),
        ("modules.json", [{"type": "a.Pooling"}], [{"type": "a.Normalize"}], "items"),
        ("original/params.json", {"norm_eps": 1e-5}, {"norm_eps": 1e-6}, "norm_eps"),
        ("model_config.yaml", "norm:\n  eps: 1e-5\n", "norm: {eps: 1e-6}", "norm.eps"),
        ("hparams.yaml", "num_modules: [1, 4]", "num_modules: [4, 1]", "num_modules"),
        ("hparams.yaml", "{scan_dir: 1, log_dir: a}", "{scan_dir: -1, log_dir: b}", "scan_dir"),
        (ADAPTER, {"init_lora_weights": True}, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        (ADAPTER, {"layers_to_transform": 0}, {"layers_to_transform": None}, "layers_to_transform"),
        ("hparams.yaml", "act: GELUFast", "act: GELU", "act"),
        ("hparams.yaml", "size: !!python/tuple [1, 2]", "size: !!python/tuple [1, 3]", "size"),
    ],
)
def test_other_files_of_settings(name, actual, expected, key, config):
    assert not beside_weights(name, actual, actual, config)
    assert beside_weights(name, actual, expected, config) == {key}
    assert diff("a", "e", exclude="config").ok and diff("a", "e", exclude=name.split("/")[0]).ok
    Path("a", name).unlink()
    report = diff("a", "e")
    assert report.ok and name.replace("/", ".").startswith(tuple(report.not_compared))


@pytest.mark.parametrize(
    ("name", "actual", "expected"),
    [
        (PREPROCESSOR, {"size": 224, "device": "cpu"}, {"size": SQUARE, "device": "cuda"}),
        (PREPROCESSOR, '\ufeff{"a": 1,\r\n"b": 0.5}', {"b": 0.5, "a": 1.0, "new": 3}),
        ("head_config.json", {"a": 1, "created_at": 5}, {"a": 1, "created_at": 6, "new": 3}),
        ("generation_config.json", {"eos_token_id": 2}, {"eos_token_id": [2]}),
        (ADAPTER, {"init_lora_weights": True}, {"init_lora_weights": "gaussian"}),
        ("training_args.json", {"overwrite_output_dir": True}, {"overwrite_output_dir": False}),
        (
            "adapter_config.json",
            {"target_modules": ["q", "v"], "base_model_name_or_path": "a", "peft_version": "0.1"},
            {"target_modules": ["v", "q"], "base_model_name_or_path": "e", "peft_version": "0.2"},
        ),
        ("modules.json", [{"type": "models.Pooling"}], [{"type": "modules.pooling.Pooling"}]),
        ("model_index.json", {"a": ["CLIPFeatureExtractor"]}, {"a": ["CLIPImageProcessorFast"]}),
        ("model_config.yaml", "\ufeffa: &x 1e-5  # Small.\r\nb: *x\r\n", "b: 1.0e-05\na: 0.00001"),
    ],
)
def test_other_files_may_be_saved_differently(name, actual, expected):
    assert not beside_weights(name, actual, expected)


def test_a_processor_that_holds_its_preprocessors_settings():
    beside_weights(PREPROCESSOR, {}, {"resample": 2})
    Path("a", PREPROCESSOR).unlink()
    Path("a/processor_config.json").write_text('{"image_processor": {"resample": 3}}')
    assert failures("a", "e") == {f"{PREPROCESSOR}.resample"}


def test_yaml_that_cannot_be_read_is_an_error_until_it_is_excluded():
    lines = [f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]" for n in range(12)]
    too_large, too_deep = "a: 1\n" + "#" * 2**20, "[" * 1000 + "]" * 1000
    for text in (
        "a: [1",
        "a: &a [*a]",
        too_large,
        too_deep,
        "\n".join([f"k0: &k0 {'a' * 9999}", *lines]),
    ):
        with pytest.raises(tm.Error, match=r"hparams\.yaml"):
            beside_weights("hparams.yaml", text, "a: 1")
        assert diff("a", "e", exclude="hparams.yaml").ok


def test_settings_follow_a_rename_of_their_folder():
    write_folder("a/unet", {"act_fn": "gelu"}), write_folder("e", {"act_fn": "silu"})
    for sides in ("ae", "ea"):
        assert failures(*sides, rename_keys={r"^unet\.": ""}) == {"config.act_fn"}


def test_an_adapters_settings_in_its_weights_file():
    for name, alpha in (("a", 8), ("e", 16)):
        metadata = {"lora_adapter_metadata": json.dumps({"unet.lora_alpha": alpha}), "config": name}
        tm.save({"w": np.ones(2)}, f"{name}.safetensors", metadata=metadata)
    differing = failures("a.safetensors", "e.safetensors")
    assert differing == {"__metadata__.json.lora_adapter_metadata.unet.lora_alpha"}


def with_metadata(name, suffix, metadata):
    path, tensors = f"{name}/model.{suffix}", {"w": np.ones(2)}
    Path(name).mkdir()
    if suffix == "safetensors":
        save_file(tensors, path, metadata)
    elif suffix == "onnx":
        write_onnx(path, tensors)
        onnx.helper.set_model_props(model := onnx.load(path), metadata)
        onnx.save(model, path)
    else:
        with h5py.File(path, "w") as file:
            file.update(tensors)
            file.attrs.update(metadata)
    return path


@pytest.mark.parametrize("suffix", ["safetensors", "onnx", "h5"])
@pytest.mark.parametrize(
    ("actual", "expected", "ok"),
    [
        ("8", "16", False),
        ("16", "16.0", True),
        ("None", "16", False),
        ("False", "true", False),
        ("True", "true", True),
        ("inf", "1e-5", False),
        ("1,2", "[1, 3]", False),
        ("(1, 2)", "[1, 2]", True),
        ("{'q': 8}", '{"q": 16}', False),
        ("{'q': 8}", '{"k": 4, "q": 8}', True),
        ("run 1", "run 2", True),
        ("(" * 999, "1if", True),
    ],
    ids=lambda value: str(value)[:9],
)
def test_numbers_in_text_metadata(suffix, actual, expected, ok):
    one = with_metadata("a", suffix, {"lora_alpha": actual, "rank": "4", "ss_started_at": "1.5"})
    other = with_metadata("e", suffix, {"lora_alpha": expected, "ss_started_at": "2.5"})
    assert diff(one, other).ok == diff("a", "e").ok == ok
    assert diff(one, other, exclude="*.lora_alpha").ok and diff(one, other, exclude="config").ok


@pytest.mark.parametrize("depth", [101, 400, 5000])
def test_settings_that_are_nested_too_deeply_are_refused(depth):
    texts = ['{"a":' * depth + digit + "}" * depth for digit in "12"]
    with pytest.raises(tm.Error, match="deeper than the limit of 100"):
        beside_weights(PREPROCESSOR, *texts)
    files = [with_metadata(str(n), "safetensors", {"x": text}) for n, text in enumerate(texts)]
    with pytest.raises(tm.Error, match="deeper than the limit of 100"):
        diff(*files)
    assert diff(*files, exclude="config").ok


@pytest.mark.parametrize(
    ("model", "key"), [("esm", "token_dropout"), ("phimoe", "router_jitter_noise")]
)
@pytest.mark.parametrize("computes_with_it", [True, False])
def test_a_setting_that_is_named_for_training_may_count(model, key, computes_with_it):
    config = {"model_type": model if computes_with_it else "mixtral"}
    assert differing(config | {key: 0}, config | {key: 1}) == ({key} if computes_with_it else set())


def test_the_kind_of_a_classifiers_problem_counts_once_it_is_set():
    single, multi = ({"problem_type": f"{n}_label_classification"} for n in ("single", "multi"))
    assert differing(single, multi) == {"problem_type"}
    assert not differing(single, {"problem_type": None})


@pytest.mark.parametrize(("part", "counts"), [("encoder", True), ("vision_config", False)])
def test_the_class_of_a_part_counts_where_any_class_may_be_chosen(part, counts):
    configs = ({part: {"model_type": name}} for name in ("bert", "roberta"))
    assert differing(*configs) == ({f"{part}.model_type"} if counts else set())


def test_metadata_that_tells_when_a_file_was_written_is_no_setting():
    names = ["run", "step", "creation_time", "createdAt", "modelspec.date", "ss_session_id"]
    one, other = (with_metadata(n, "safetensors", dict.fromkeys(names, n)) for n in "12")
    assert diff(one, other).ok


@pytest.mark.parametrize("stated", ['{"size": {"shortest_edge": 256}}', '{"eps": 2}'])
def test_a_config_in_the_metadata_counts_whatever_stands_beside_it(stated):
    configs = {"a": '{"size": 224, "eps": 1}', "e": stated}
    sides = (
        with_metadata(name, "safetensors", {"config": config, "general.architecture": "vit"})
        for name, config in configs.items()
    )
    assert not diff(*sides).ok
