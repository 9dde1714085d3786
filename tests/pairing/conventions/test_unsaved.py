"""A folder need not store what Transformers makes as it loads the model."""

import numpy as np
import pytest
from formats.writers import normal
from pairing.conventions.models import LLAMA, diff, failures, write_folder

import tensormatch as tm

TABLE, HEAD = normal(20, 32), "lm_head.weight"
ONCE = {"model.embed_tokens.weight": TABLE, "model.norm.weight": normal(32)}
TIED = LLAMA | {"tie_word_embeddings": True}


def test_a_copy_of_a_tied_weight_faces_the_embedding():
    write_folder("once", TIED, ONCE)
    write_folder("twice", TIED, ONCE | {HEAD: TABLE})
    write_folder("wrong", TIED, ONCE | {HEAD: -TABLE})
    assert diff("once", "twice").ok and diff("twice", "once").ok
    assert "since its config ties them" in str(diff("twice", "once"))
    assert failures("once", "wrong") == failures("wrong", "once") == {HEAD}


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        LLAMA | {"tie_word_embeddings": False},
        LLAMA | {"text_config": {"tie_word_embeddings": True}},
        TIED | {"text_config": {"tie_word_embeddings": False}},
    ],
)
def test_an_output_layer_that_may_not_be_tied_is_missing(config):
    write_folder("once", config, ONCE)
    write_folder("twice", config, ONCE | {HEAD: TABLE})
    assert failures("once", "twice") == failures("twice", "once") == {HEAD}


def test_only_the_original_may_leave_the_tie_unstated():
    write_folder("once", LLAMA, ONCE)
    write_folder("twice", TIED, ONCE | {HEAD: TABLE})
    assert diff("twice", "once").ok and failures("once", "twice") == {HEAD}
    assert failures("twice", "once/model.safetensors") == {HEAD}


@pytest.mark.parametrize("table", ["model.embed_tokens.weight", "model.wte.weight"])
def test_a_map_between_tied_folders(table):
    write_folder("once", TIED, ONCE)
    write_folder("twice", TIED, {table: TABLE, HEAD: TABLE, "norm": ONCE["model.norm.weight"]})
    assert tm.infer_map(tm.load("twice"), tm.load("once")).ok
    assert tm.infer_map(tm.load("once"), tm.load("twice")).ok


def test_a_buffer_that_only_counts_may_be_dropped():
    key, positions = "embeddings.position_ids", np.arange(8)[None]
    weights = {"embeddings.word_embeddings.weight": TABLE}
    write_folder("saved", LLAMA, weights)
    write_folder("plain", LLAMA, weights | {key: positions})
    write_folder("shifted", LLAMA, weights | {key: positions + 2})
    assert diff("saved", "plain").ok and key in str(diff("saved", "plain"))
    assert failures("saved", "shifted") == failures("shifted", "plain") == {key}
    assert failures("plain", "saved") == failures("saved/model.safetensors", "plain") == {key}
