"""Map files: the stored format, one line for each mistake, and a fuzzer."""

import random
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

import tensormatch as tm
from tensormatch.pairing.maps.toml_files import dumps, parse, read_map

STORED = Path(__file__).with_name("format_1.toml")
TEXT = STORED.read_text("utf-8")


def sides():
    generator = np.random.default_rng(0)
    shapes = {"q.weight": (8, 3), "k.weight": (4, 3), "norm": (3,), "inv_freq": (2,)}
    shapes = {f"layers.{i}.{key}": shape for i in range(2) for key, shape in shapes.items()}
    shapes["table"] = 4, 3
    expected = {key: generator.normal(size=shape).astype("f") for key, shape in shapes.items()}
    table = expected["table"]
    actual = {
        "embed": np.pad(table[::2].astype(float) * 3 / 2, [(0, 1), (0, 0)]).astype(np.float16),
        "rest": table[1::2, ::-1].reshape(3, 2),
    }
    for rank, i in np.ndindex(2, 2):
        q, k = (np.split(expected[f"layers.{i}.{name}.weight"], 2)[rank] for name in "qk")
        rows = [q[0], q[2], k[0], 0 * k[0], q[1], q[3], k[1], 0 * k[0]]
        actual[f"rank_0{rank}.h{i + 1}.qk.weight"] = np.stack(rows)
        actual[f"rank_0{rank}.norms"] = np.stack([expected[f"layers.{n}.norm"] + 1 for n in (0, 1)])
    return actual, expected


ACTUAL, EXPECTED = sides()


def test_a_map_of_format_1_still_means_the_same():
    tm.assert_equal(ACTUAL, EXPECTED, map=STORED)


def test_a_map_is_written_as_it_was_read():
    found = read_map(STORED)
    assert parse(tomllib.loads(dumps(found)), found.label) == found


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_map_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "map.toml"
    path.write_text(TEXT, encoding, newline="\r\n")
    tm.assert_equal(ACTUAL, EXPECTED, map=str(path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "", "a map starts with the line: format = 1"),
        ("format = 1", "format = 2", "its format is 2, .* upgrade"),
        ("add = 1", "add = ", r"not valid TOML: .*line 21"),
        ("add = 1", "addd = 1", r"rule 2 \(rank_\{rank:02\}.norms\): .*'addd'; did you mean add"),
        ("add = 1", 'add = "1"', "rule 2 .*add must be a finite number"),
        ("add = 1", 'drop = "table"', "rule 2 .*drop belongs at the top"),
        ("add = 1", "concat = 0", "rule 2 .*needs a list of several sources"),
        ("multiply = 3", "multiply = 0", "rule 3 .*would lose the values"),
        ("{layer}.norm", "{layer}.nrm", "rule 2 .*no tensor .* the nearest is 'layers.1.norm'"),
        ("{i}.k.", "{i}.key.", "rule 1 .*expected has no tensor 'layers.0.key.weight'"),
        ("{i+1}", "{i**2}", "rule 1 .*is no placeholder"),
        ("{i+1}", "{i+1", "rule 1 .*a lone '{'"),
        ("qk.{*}", "qk.weight", r"rule 1 .*\{\*\} must be in actual and in every key"),
        ("half = 2", "half = 3", r"rule 1 .*layers.0.q.weight: rearrange does not fit .*\(8, 3\)"),
        ("half = 2", "half = 2, halve = 2", "rule 1 .*'halve', which is no axis"),
        ("sizes = { rank = 2 }", "", "rule 2 .*sizes must say how many"),
        ("groups = 2", "groups = 4", "rule 1 .*groups = 4 does not divide"),
        ("concat = 0", "concat = 1", "rule 1 .*does not divide axis 1"),
        ("c -> layer c", "c -> layer", "rule 2 .*rearrange does not fit"),
        ("c -> layer c", "c -> layer c 99999999999999", r"rule 2 .*more than 2\*\*44 values"),
        ("sizes = { rank = 2 }", "sizes = { rank = 99999999 }", "rule 2 .*more than 131,072"),
        ("stop = 2, every = 2", "stop = 5", "rule 4 .*take stops at 5, beyond the 4"),
        ("[3, 2]", "[3, 3]", "rule 4 .*reshape cannot turn"),
        ("inv_freq", "inv_frequency", "drop has .* no such tensor"),
    ],
)
def test_a_mistake_gets_one_line_with_its_rule(tmp_path, old, new, message):
    path = tmp_path / "map.toml"
    path.write_text(TEXT.replace(old, new, 1))
    with pytest.raises(tm.Error, match=rf"^{re.escape(str(path))}: {message}[^\n]*\Z"):
        tm.compare(ACTUAL, EXPECTED, map=path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"\x80\x81abcd", "UTF-8"), (b" " * (5 << 20), "at most 4 MiB")],
    ids=["absent", "binary", "huge"],
)
def test_a_file_that_is_no_map(tmp_path, content, message):
    if content:
        (tmp_path / "map").write_bytes(content)
    with pytest.raises(tm.Error, match=message):
        tm.compare(1, 1, map=tmp_path / "map")


TOKENS = re.findall(r"\w+|\s+|.", TEXT)
ODD = ["-1", "0", "1e999", "nan", "true", "99999999999", "[]", "{}", "[[]]", '""', "é", "...", "->"]
ODD += ["{*}", "{i}", "()", "_", "1979-05-27", "tensor", "\\u0000", "int8", "{ zeros = 1 }", "²"]


@pytest.mark.filterwarnings("ignore:.*axis name")
def test_a_damaged_map_is_refused_in_one_line_or_accounts_for_every_value(tmp_path):
    """Each mutant that still passes must also notice a change to any of expected's tensors."""
    chance, path, outcomes = random.Random(0), tmp_path / "map.toml", set()
    words = [at for at, token in enumerate(TOKENS) if token.isalnum()]
    for _ in range(1500):
        tokens = list(TOKENS)
        for _ in range(chance.choice([1, 1, 2])):
            at = chance.choice(words) if chance.random() < 0.8 else chance.randrange(len(tokens))
            tokens[at] = chance.choice([chance.choice(ODD), TOKENS[chance.choice(words)], ""])
        path.write_text("".join(tokens), "utf-8")
        try:
            passed = tm.all_equal(ACTUAL, EXPECTED, map=path)
        except tm.Error as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error), "".join(tokens)
            passed = None
        outcomes.add(passed)
        if passed:
            key = chance.choice([key for key in EXPECTED if "inv_freq" not in key])
            assert not tm.all_equal(ACTUAL, EXPECTED | {key: -EXPECTED[key]}, map=path)
    assert outcomes == {None, False, True}
