import json
import shutil
from itertools import permutations
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import transformers
from pairing.conventions.models import diff, failures, write_folder

import tensormatch as tm

WEIGHTS = {"w": np.arange(4, dtype=np.float32)}


@pytest.fixture(autouse=True)
def original():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(["the cat sat on the mat"], trainer)
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    write_folder("e", {}, WEIGHTS)
    tokenizer.save("e/tokenizer.json")
    tokenizer.model.save("e")
    config = {"bos_token": {"content": "<s>", "__type": "AddedToken"}, "eos_token": "</s>"}
    Path("e/tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "{{ a }}"}))
    shutil.copytree("e", "a")


def edit(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def swap(ids):
    ids["a"], ids["t"] = ids["t"], ids["a"]


def test_a_tokenizer_may_be_saved_again_or_dropped():
    write_folder("saved", {}, WEIGHTS)
    assert diff("saved", "e").ok
    transformers.PreTrainedTokenizerFast.from_pretrained("e", pad_token="<p>").save_pretrained(
        "saved"
    )
    old_merges = Path("e/merges.txt").read_text().splitlines()[1:]
    edit("e/tokenizer.json", lambda fast: fast["model"].update(merges=old_merges))
    assert diff("saved", "e").ok and diff("a", "e").ok


@pytest.mark.parametrize(
    ("file", "change", "name"),
    [
        ("tokenizer.json", lambda fast: swap(fast["model"]["vocab"]), "tokens"),
        ("tokenizer.json", lambda fast: fast["added_tokens"].pop(), "tokens"),
        ("tokenizer.json", lambda fast: fast["model"]["merges"].reverse(), "merges"),
        ("tokenizer.json", lambda fast: fast.update(normalizer=None), "normalizer"),
        ("tokenizer.json", lambda fast: fast.update(post_processor=None), "before_text"),
        ("tokenizer_config.json", lambda config: config.update(eos_token="<end>"), "eos_token"),
        ("tokenizer_config.json", lambda config: config.update(chat_template=""), "chat_template"),
        (
            "tokenizer.json",
            lambda fast: fast["added_tokens"][2].update(rstrip=True),
            "added_tokens",
        ),
        ("tokenizer.json", lambda fast: fast.update(decoder={"type": "Fuse"}), "decoder"),
        ("tokenizer.json", lambda fast: fast["post_processor"]["pair"].reverse(), "pair"),
        ("tokenizer.json", lambda fast: fast["added_tokens"][1].update(special=False), "special"),
        ("tokenizer.json", lambda fast: fast["added_tokens"].pop(1), "special"),
        ("vocab.json", swap, "vocab.json"),
    ],
)
def test_a_changed_tokenizer_fails_by_name(file, change, name):
    edit(f"a/{file}", change)
    assert failures("a", "e") == {f"tokenizer.{name}"}
    assert diff("a", "e", exclude="tokenizer").ok


def rebuild(folder, **parts):
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(f"{folder}/tokenizer.json")


def save_again():
    transformers.PreTrainedTokenizerFast.from_pretrained("e").save_pretrained("a")


def template(single, bos=0):
    return tokenizers.processors.TemplateProcessing(single, None, [("<s>", bos), ("</s>", 1)])


@pytest.mark.parametrize(
    "processor",
    [
        lambda bos: template("<s> $A", bos),
        lambda bos: tokenizers.processors.BertProcessing(("</s>", 1), ("<s>", bos)),
    ],
)
def test_a_post_processor_adds_ids_and_not_names(processor):
    rebuild("e", post_processor=processor(0))
    save_again()
    assert diff("a", "e").ok
    rebuild("a", post_processor=processor(1))
    assert failures("a", "e") == {"tokenizer.post_processor"}


def test_a_decoders_options_count_where_it_reads_them():
    kinds = tokenizers.decoders
    for folder, mark, prefix in ("e", "_", True), ("a", "-", False):
        steps = [kinds.ByteLevel(), kinds.Replace(mark, " ")]
        rebuild(folder, decoder=kinds.Sequence(steps))
        edit(
            f"{folder}/tokenizer.json",
            lambda fast, on=prefix: fast["decoder"]["decoders"][0].update(add_prefix_space=on),
        )
    assert failures("a", "e") == {"tokenizer.decoder.Replace_0.pattern"}


@pytest.mark.parametrize("name", ["padding", "truncation"])
def test_of_saved_padding_and_truncation_only_the_side_counts(name):
    state("e", pad_token="</s>", **{f"{name}_side": "right"})
    used = transformers.PreTrainedTokenizerFast.from_pretrained("e")
    used("the cat", padding="max_length", truncation=True, max_length=2)
    used.save_pretrained("a")
    assert diff("a", "e").ok and diff("e", "a").ok
    edit("a/tokenizer.json", lambda fast: fast[name].update(direction="Left"))
    assert diff("a", "e").ok
    edit("a/tokenizer_config.json", lambda config: config.pop(f"{name}_side"))
    assert failures("a", "e") == {f"tokenizer.{name}_side"}


@pytest.mark.parametrize(("token", "name"), [("<x>", "tokens"), ("cat", "special")])
@pytest.mark.parametrize("key", ["additional_special_tokens", "extra_special_tokens"])
def test_a_special_token_may_be_gained_only_if_the_original_names_it(token, name, key):
    state("e", **{key: [token]})
    save_again()
    assert diff("a", "e").ok
    state("e", **{key: []})
    assert failures("a", "e") == {f"tokenizer.{name}"}


def state(folder, **config):
    edit(f"{folder}/tokenizer_config.json", lambda stated: stated.update(config))


@pytest.mark.parametrize(
    ("name", "actual", "expected"),
    [
        ("padding_side", "left", "right"),
        ("truncation_side", "left", "right"),
        ("model_max_length", 2, 512),
    ],
)
def test_padding_and_truncation_count_where_both_state_them(name, actual, expected):
    state("e", **{name: expected})
    write_gguf("right.gguf")
    assert diff("a", "e").ok and diff("right.gguf", "e").ok
    save_again()
    assert diff("a", "e").ok
    state("a", **{name: actual})
    assert failures("a", "e") == {f"tokenizer.{name}"}


def test_the_placeholder_for_no_length_states_none():
    state("e", max_len=512)
    state("a", model_max_length=int(1e30))
    assert diff("a", "e").ok and diff("e", "a").ok
    state("a", model_max_length=2)
    assert failures("a", "e") == {"tokenizer.model_max_length"}


@pytest.mark.parametrize(
    ("file", "text"),
    [("chat_template.jinja", "{{ a }}"), ("chat_template.json", '{"chat_template": "{{ a }}"}')],
)
def test_a_chat_template_may_be_gained_or_moved_but_not_lost(file, text):
    edit("a/tokenizer_config.json", lambda config: config.pop("chat_template"))
    assert failures("a", "e") == {"tokenizer.chat_template"}
    assert diff("e", "a").ok and diff("a", "e", exclude="tokenizer.chat_template").ok
    Path("a", file).write_text(text)
    assert diff("a", "e").ok and diff("e", "a").ok


STEPS, MARK = tokenizers.normalizers, "\u2581"
METASPACE = tokenizers.pre_tokenizers.Metaspace
OLD_STYLE = STEPS.Sequence([STEPS.Prepend(MARK), STEPS.Replace(" ", MARK)])


def mark_spaces(folder, normalizer, pre_tokenizer, **config):
    rebuild(folder, normalizer=normalizer, pre_tokenizer=pre_tokenizer)
    state(folder, **config)


@pytest.mark.parametrize(
    ("actual", "expected", "name"),
    [
        ((None, None), (None, METASPACE()), "space_mark"),
        ((None, METASPACE("_")), (OLD_STYLE, None), "space_mark"),
        ((STEPS.Replace(" ", MARK), None), (OLD_STYLE, None), "Replace.prepends"),
        ((None, METASPACE(prepend_scheme="never")), (None, METASPACE()), "Metaspace.prepends"),
        ((None, METASPACE(split=False)), (None, METASPACE()), "Metaspace.split"),
        ((STEPS.Strip(), METASPACE()), (None, METASPACE()), "Metaspace.other_steps"),
    ],
)
def test_how_spaces_are_marked(actual, expected, name):
    mark_spaces("a", *actual)
    mark_spaces("e", *expected)
    assert f"tokenizer.{name}" in failures("a", "e")


@pytest.mark.parametrize("steps", [(OLD_STYLE, None), (None, METASPACE(prepend_scheme="always"))])
def test_a_class_may_build_its_steps_for_spaces_anew(steps):
    mark_spaces("e", *steps, tokenizer_class="LlamaTokenizer", legacy=False)
    edit("e/tokenizer.json", lambda fast: fast["model"].update(byte_fallback=True, fuse_unk=True))
    transformers.LlamaTokenizer.from_pretrained("e").save_pretrained("a")
    assert diff("a", "e").ok


def test_a_slow_tokenizers_files_face_a_fast_ones():
    edit("e/tokenizer.json", lambda fast: fast["added_tokens"].pop())
    for path in ("a/tokenizer.json", "e/vocab.json", "e/merges.txt"):
        Path(path).unlink()
    assert diff("a", "e").ok
    edit("a/vocab.json", swap)
    assert failures("a", "e") == {"tokenizer.tokens"}


@pytest.mark.parametrize("name", ["spiece.model", "{}0_spiece.model"])
def test_another_kind_of_file_must_have_the_same_bytes(name):
    for folder in "ae":
        Path(folder, name.format(folder)).write_bytes(b"\n\0" + folder.encode())
    assert failures("a", "e") == {"tokenizer.spiece.model"}


@pytest.mark.parametrize("text", ["{", '{"model": 1}', '{"added_tokens": [1]}'])
def test_a_damaged_tokenizer_is_an_error_until_it_is_excluded(text):
    Path("a/tokenizer.json").write_text(text)
    with pytest.raises(tm.Error, match="damaged"):
        diff("a", "e")
    assert diff("a", "e", exclude="tokenizer").ok


def write_gguf(path, change=lambda *_: None, kind="gpt2", special_type=gguf.TokenType.CONTROL):
    tokenizer = tokenizers.Tokenizer.from_file("e/tokenizer.json")
    tokens = [*map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())), "[PAD99]"]
    special = gguf.SpecialVocab("e", load_merges=True)
    special.add_special_token["bos"] = tokenizer.encode("cat").tokens[0] == "<s>"
    change(tokens, special)
    writer = gguf.GGUFWriter(path, "any")
    writer.add_tokenizer_model(kind)
    writer.add_token_list(tokens)
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    writer.add_token_types([special_type if token in added else 1 for token in tokens])
    special.add_to_gguf(writer, quiet=True)
    writer.add_tensor("w", WEIGHTS["w"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda tokens, _: tokens.insert(5, tokens.pop(6)), "tokens"),
        (lambda _, special: special.merges.pop(), "merges"),
        (lambda _, special: setattr(special, "chat_template", "{{ b }}"), "chat_template"),
        (lambda _, special: special.special_token_ids.update(eos=0), "eos_token"),
        (lambda _, special: special.add_special_token.update(bos=False), "add_bos_token"),
    ],
)
def test_ggufs_tokenizer(change, name):
    write_gguf("right.gguf")
    write_gguf("wrong.gguf", change)
    assert diff("right.gguf", "e").ok and diff("e", "right.gguf").ok
    assert diff("right.gguf", "right.gguf").ok
    assert failures("wrong.gguf", "e") == failures("e", "wrong.gguf") == {f"tokenizer.{name}"}
    assert len(failures("wrong.gguf", "right.gguf")) == 1
    assert diff("wrong.gguf", "right.gguf", exclude="tokenizer").ok


def test_gguf_needs_the_originals_algorithm_merges_and_special_tokens():
    write_gguf("model.gguf", kind="llama")
    write_gguf("merges.gguf", lambda _, special: special.merges.clear())
    write_gguf("special.gguf", special_type=gguf.TokenType.NORMAL)
    for name in ("model", "merges", "special"):
        assert failures(f"{name}.gguf", "e") == {f"tokenizer.{name}"}


def test_ggufs_sentencepiece_needs_no_merges_and_no_marks():
    rebuild("e", pre_tokenizer=METASPACE())
    write_gguf("a.gguf", lambda _, special: special.merges.clear(), "llama", gguf.TokenType.NORMAL)
    assert diff("a.gguf", "e").ok


@pytest.mark.parametrize(
    ("role", "single", "config", "right"),
    [
        ("bos", "$A", {}, [False]),
        ("eos", "$A", {}, [False]),
        ("eos", "$A </s>", {}, [True]),
        ("eos", "$A </s>", {"add_eos_token": True}, [True]),
        ("bos", "<s> $A", {"bos_token": None, "cls_token": "<s>"}, [True]),
        ("bos", "</s> <s> $A", {}, [False, True]),
        ("bos", "$A", {"add_bos_token": True}, [False, True]),
        ("bos", "<s> $A", {"add_bos_token": False}, [False, True]),
    ],
)
def test_gguf_adds_to_a_text_what_the_original_does(role, single, config, right):
    rebuild("e", post_processor=template(single))
    state("e", **config)
    for adds in (False, True):
        flag = {role: adds}
        write_gguf("a.gguf", lambda _, special, flag=flag: special.add_special_token.update(flag))
        wrong = set() if adds in right else {f"tokenizer.add_{role}_token"}
        assert failures("a.gguf", "e") == wrong


def test_a_gguf_file_may_gain_a_chat_template_but_not_lose_it():
    write_gguf("right.gguf")
    write_gguf("lost.gguf", lambda _, special: setattr(special, "chat_template", None))
    Path("e/tokenizer.json").unlink()
    for original in ("e", "right.gguf"):
        assert failures("lost.gguf", original) == {"tokenizer.chat_template"}
        assert diff(original, "lost.gguf").ok


def test_named_chat_templates_in_each_form():
    named = {"default": "{{ a }}\r\n{{ b }}\n", "tool-use": "{{ tools }}\n", "rag": "{{ c }}"}
    state("e", chat_template=[{"name": name, "template": text} for name, text in named.items()])
    write_folder("saved", {}, WEIGHTS)
    transformers.PreTrainedTokenizerFast.from_pretrained("e").save_pretrained("saved")
    write_gguf("right.gguf")
    assert all(diff(*pair).ok for pair in permutations(["e", "saved", "right.gguf"], 2))
    shutil.copytree("saved", "copy")
    Path("saved/additional_chat_templates/tool-use.jinja").write_text("{{ other }}")
    for original in ("e", "copy", "right.gguf"):
        assert failures("saved", original) == {"tokenizer.chat_template.tool_use"}


def test_a_processor_has_a_chat_template_of_its_own():
    state("e", chat_template="{{ a }}")
    state("a", chat_template="{{ a }}")
    Path("e/chat_template.json").write_text(json.dumps({"chat_template": "{{ image }}"}))
    assert failures("a", "e") == {"tokenizer.processor_chat_template"}
    for text, ok in ("{{ image }}\n", True), ("{{ image }}\n\n", False), ("{{ a }}", False):
        Path("a/chat_template.json").write_text(json.dumps({"chat_template": text}))
        assert diff("a", "e").ok == ok
