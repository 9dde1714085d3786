"""The places of mismatches: in words, in JSON and in the picture."""

import pickle

import numpy as np
import pytest

import tensormatch as tm


def entry_for(flags, **options):
    """An outcome with mismatches just at ``flags``."""
    rng = np.random.default_rng(0)
    expected = rng.standard_normal(flags.shape, np.float32)
    actual = expected + flags * (1 + rng.random(flags.shape, np.float32))
    (entry,) = tm.compare(actual, expected, **options).entries
    return entry


def at(shape, *places):
    flags = np.zeros(shape, bool)
    for place in places:
        flags[place] = True
    return flags


S, SQUARE = np.s_, (256, 256)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (at(SQUARE, S[:, 1::2]), "every 2nd column from 1"),
        (at(SQUARE, S[64:200:3]), "every 3rd row from 64 to 199"),
        (np.broadcast_to(np.arange(256) % 32 >= 24, SQUARE), "columns 24:32 of every 32"),
        (at(SQUARE, S[:-1]), "all but the last row"),
        (at(SQUARE, S[:, 1:]), "all but the first column"),
        (at(SQUARE, S[:100], S[104:]), "all but rows 100:104"),
        (at(SQUARE, S[128:140]), "rows 128:140 (128 is a power of two)"),
        (at(SQUARE, S[3, 4], S[100, 7]), "at [3, 4], [100, 7]"),
        (np.triu(np.ones(SQUARE, bool), 1), "above the diagonal"),
        (np.tril(np.ones((3, 9, 9), bool)), "on and below the diagonal"),
        (at(SQUARE, S[3, 4]), "only at [3, 4]"),
        (at(SQUARE, S[250:], S[:, 192:]), "along the edges, rows 250:256 and columns 192:256"),
        (~at((3, 99, 99), S[:, 1:-1, 1:-1]), "along the edges, axis-1 indices 0, 98 and axis-2"),
        (at(SQUARE, S[250:], S[:, 192:], S[9, 9]), "scattered"),
        (at((4, 64, 64), S[2]) & np.tri(64, dtype=bool), "only axis-0 index 2, on and below"),
        (np.eye(256, dtype=bool), "on the diagonal"),
        (np.random.default_rng(1).random(SQUARE) < 0.001, "scattered"),
        (
            at(SQUARE, S[:, 200:]) & (np.random.default_rng(1).random(SQUARE) < 0.01),
            "scattered within columns 20",
        ),
        (at(1_000_003, S[-77:]), "indices 999926:1000003"),
        (at(1_000_003, S[300_001:700_003]), "indices 300001:700003"),
        (at(1_000_003, S[5], S[70_001], S[900_002]), "indices 5, 70001, 900002"),
        (at(1_000_003, S[1::2]), "every 2nd index"),
    ],
)
def test_words(flags, words):
    assert entry_for(flags).where_text.startswith(words)


def test_names_and_json():
    entry = entry_for(at((8, 200, 64), S[3, 192:]), names="head seq dim")
    assert entry.where_text.startswith("only head 3, seq 192:200 (192 is 3 x 64")
    where = tm.Report([entry]).to_dict()["entries"][0]["where"]
    assert [(w["axis"], w["name"], w["ranges"]) for w in where] == [
        (0, "head", [[3, 4]]),
        (1, "seq", [[192, 200]]),
    ]


def test_scattered_mismatches_restrict_no_axis():
    rng = np.random.default_rng(2)
    for share in (0.001, 0.01, 0.5):
        assert entry_for(rng.random((100, 300)) < share).where == []


def test_a_map_is_telling_only_if_it_adds_to_the_words():
    assert entry_for(at(SQUARE, S[:, 192:])).picture.telling
    for flags in (at(SQUARE, S[3, 4]), at(SQUARE, S[:]), at(SQUARE, S[:]) & ~at(SQUARE, S[3, 4])):
        picture = pickle.loads(pickle.dumps(entry_for(flags).picture))
        assert not picture.telling
        assert 1 <= np.max(picture.errors) <= 2 and sum(picture.histogram.mismatched)


def test_one_mismatch_that_the_sample_misses_refutes_a_diagonal():
    flags = np.triu(np.ones((600, 600), bool), 1)
    flags[411, 257] = True
    assert "diagonal" not in entry_for(flags).where_text


def random_flags(rng):
    shape = tuple(rng.integers(2, [9, 300, 90]))[rng.integers(3) :]
    flags = rng.random(shape) < rng.choice([0.002, 0.3, 1])
    for axis, size in enumerate(shape):
        start, stop = sorted(rng.integers(0, size + 1, 2))
        index = np.arange(size)
        kept = [
            index >= 0,
            (start <= index) & (index <= stop),
            index % 5 < 2,
            rng.random(size) < 0.3,
        ]
        flags &= np.expand_dims(kept[rng.integers(4)], [i for i in range(len(shape)) if i != axis])
    return flags


def test_ranges_cover_every_mismatch_and_exact_ones_nothing_else():
    rng = np.random.default_rng(3)
    for flags in (random_flags(rng) for _ in range(300)):
        for where in entry_for(flags).where:
            hit = set(flags.nonzero()[where.axis].tolist())
            covered = {i for start, stop in where.ranges for i in range(start, stop)}
            assert hit == covered if where.exact else hit < covered
            assert len(where.ranges) <= 32
            if where.period:
                assert {i % where.period for i in hit} == {
                    i for r in where.phases for i in range(*r)
                }


def test_no_cell_with_a_mismatch_looks_clean():
    rng = np.random.default_rng(4)
    cases = [random_flags(rng) for _ in range(200)] + [np.triu(np.ones((300, 300), bool), 1)]
    for flags in (flags for flags in cases if flags.any() and flags.size > 12):
        picture = entry_for(flags).picture
        sides = [side for side in (picture.rows, picture.columns) if side.axis is not None]
        counts = flags.astype(float)
        for side in sides:
            counts = np.add.reduceat(counts, side.edges[:-1], side.axis)
        counts = counts.sum(tuple({*range(flags.ndim)} - {side.axis for side in sides}))
        shares = np.reshape(picture.shares, counts.shape)
        assert max(shares.shape) <= 64
        assert (shares[counts > 0] > 0).all() and shares.max() <= 1 + 1e-9
        if not picture.sampled:
            assert ((shares > 0) == (counts > 0)).all()
            histogram = picture.histogram
            assert sum(histogram.counts) + histogram.exact == flags.size
            assert sum(histogram.mismatched) == flags.sum()
    assert not np.tril(shares, -1).any()
