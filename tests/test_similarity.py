import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr

from privlens import PrivlensError, PrivlensWarning, cka, rsa
from privlens.lenses.cka import centre, cka_with_interval
from privlens.lenses.intervals import ratio
from privlens.lenses.rsa import rank_pairs, rsa_with_interval


def related(count=300, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(count, 12)) + rng.normal(size=(count, 1))
    return a, np.c_[a, a[:, :5]] + noise * rng.normal(size=(count, 17))


def gram_cka(a, b):
    centring = np.eye(len(a)) - 1 / len(a)
    k, m = (centring @ x @ x.T @ centring for x in (a, b))
    return (k * m).sum() / np.linalg.norm(k) / np.linalg.norm(m)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x[:4],
        lambda x: x.astype(np.float32),
        lambda x: x + 300,
        lambda x: x * 1e-30,
        lambda x: x[np.arange(len(x)) % 170],
        lambda x: np.eye(x.shape[1])[x.argmax(1)],
    ],
    ids=["plain", "four items", "float32", "nearly parallel", "tiny", "repeated rows", "two distances only"],
)
def test_rsa_equals_scipy(change):
    a, b = map(change, related(600))
    expected = spearmanr(*(pdist(x.astype(np.float64), "cosine") for x in (a, b))).statistic
    assert abs(rsa(a, b) - expected) < 1e-6


def test_cka_equals_the_gram_form_for_tall_and_wide_arrays():
    a, b = related()
    assert cka(a + 1e4, b) == pytest.approx(gram_cka(a, b), abs=1e-9)
    wide = np.random.default_rng(0).normal(size=(2, 12, 768))
    with pytest.warns(PrivlensWarning, match="unrelated vectors would reach"):
        assert cka(*wide) == pytest.approx(gram_cka(*wide), abs=1e-9)


def test_the_floor_of_cka_is_its_mean_over_shuffles():
    (a, b), rng = related(30), np.random.default_rng(0)
    shuffled = np.mean([gram_cka(a, rng.permutation(b)) for _ in range(2000)])
    assert cka_with_interval(centre(a), centre(b))["floor"] == pytest.approx(shuffled, abs=0.004)


@pytest.mark.parametrize("measure", [rsa, cka])
def test_inputs_are_taken_as_they_come_and_left_unchanged(measure):
    a, b = related()
    a[3] = 0
    copy, value = a.copy(), measure(a, b)
    assert type(value) is float and 0 < value < 1 and np.array_equal(a, copy)
    assert measure(torch.tensor(a, requires_grad=True), b.tolist()) == value and measure(a, a) == pytest.approx(1)


@pytest.mark.parametrize("measure", [rsa, cka])
@pytest.mark.parametrize(
    ("a", "message"),
    [
        (np.full((300, 4), 0.1), "undefined"),
        (np.zeros((300, 4)), "undefined"),
        (np.full((300, 4), np.nan), "NaN"),
        (np.ones((299, 4)), "same items"),
        (np.ones(300), "same items"),
        (["text"] * 300, "numbers"),
    ],
)
def test_what_has_no_similarity_is_refused(measure, a, message):
    with pytest.raises(PrivlensError, match=message):
        measure(a, related()[1])


@pytest.mark.parametrize("noise", [0.3, 2.0])
def test_the_intervals_match_the_full_bootstrap_over_sentences(noise):
    (a, b), rng, draws = related(150, noise), np.random.default_rng(0), []
    one, other = (squareform(pdist(x, "cosine")) for x in (a, b))
    for _ in range(500):
        rows = rng.integers(150, size=150)
        pairs = np.triu(rows[:, None] != rows, 1)
        draws.append(
            (spearmanr(one[rows][:, rows][pairs], other[rows][:, rows][pairs]).statistic, gram_cka(a[rows], b[rows]))
        )
    found = rsa_with_interval(rank_pairs(a), rank_pairs(b)), cka_with_interval(centre(a), centre(b))
    for row, full in zip(found, np.transpose(draws), strict=True):
        assert 0.8 < np.std(row["draws"]) / np.std(full) < 1.2


def test_the_rsa_interval_covers_the_true_value():
    truth = np.mean([rsa(*related(1500, seed=seed)) for seed in range(1000, 1010)])
    rows = [rsa_with_interval(*map(rank_pairs, related(100, seed=seed))) for seed in range(150)]
    assert 0.89 <= np.mean([row["low"] <= truth <= row["high"] for row in rows]) <= 0.995


def test_two_models_share_their_resamples():
    scores = np.random.default_rng(0).random(200)
    first, second = ratio(scores, np.ones(200)), ratio(scores + 0.01, np.ones(200))
    assert np.allclose(np.subtract(second["draws"], first["draws"]), 0.01) and first["high"] > second["low"]
