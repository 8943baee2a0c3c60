"""Each sampler against an independent answer and against its own claim, and wrong samplers against both."""

import math

import numpy as np
import pytest
from scipy import stats
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist

from privlens import Mechanism, PrivlensError, check_mechanism
from privlens.mechanisms.additive import Laplace, Mahalanobis, Vickrey, laplace_noise
from privlens.mechanisms.checks import small_vocabulary
from privlens.mechanisms.grouped import partition
from privlens.mechanisms.mechanism import MECHANISMS, build_mechanism, draw
from privlens.mechanisms.vocabulary import Vocabulary
from privlens.privacy.private_training import rounded_up


def slow_noise(width, epsilon, rng, count=60_000):
    """exp(−ε‖z‖) by another road: a normal whose variance is Gamma((n + 1)/2, scale 2/ε²)."""
    return rng.normal(size=(count, width)) * np.sqrt(rng.gamma((width + 1) / 2, 2 / epsilon**2, (count, 1)))


def laplace(word, epsilon, rng):
    return cdist(word.vectors + slow_noise(3, epsilon, rng), word.vocabulary.vectors).argmin(1)


def shape(vectors, stretch=0.9):
    covariance = np.cov(vectors.T)
    return stretch * covariance * 3 / np.trace(covariance) + (1 - stretch) * np.eye(3)


def mahalanobis(word, epsilon, rng):
    vectors = word.vocabulary.vectors
    return cdist(word.vectors + slow_noise(3, epsilon, rng) @ sqrtm(shape(vectors)), vectors).argmin(1)


def vickrey(word, epsilon, rng, t=0.3):
    apart = cdist(word.vectors + slow_noise(3, epsilon, rng), word.vocabulary.vectors)
    order, (d1, d2) = apart.argsort(1), np.sort(apart, 1)[:, :2].T
    return np.where(rng.binomial(1, (1 - t) * d2 / (t * d1 + (1 - t) * d2)), order[:, 0], order[:, 1])


def apart(word, snap=False):
    vectors = word.vocabulary.vectors
    found = cdist(word.vectors, vectors)[0]
    return cdist(vectors, vectors)[found.argmin()] if snap else found


def normalised(weights):
    return weights / weights.sum()


def santext(word, epsilon, rng):
    return normalised(np.exp(-epsilon * apart(word) / 2))


def tem(word, epsilon, rng, beta=0.4):
    """Carvalho et al.'s own form: Gumbel noise on the near words and on one outcome that stands for all far ones."""
    gamma, d = 2 / epsilon * math.log((1 - beta) * 9 / beta), apart(word)
    near, far = np.flatnonzero(d <= gamma), np.flatnonzero(d > gamma)
    scores = np.r_[-d[near], -gamma + 2 * math.log(len(far) or 1e-300) / epsilon]
    picks = (scores + rng.gumbel(scale=2 / epsilon, size=(60_000, len(scores)))).argmax(1)
    return np.where(picks < len(near), np.r_[near, 0][picks], rng.choice(far if len(far) else [0], 60_000))


def santext_plus(word, epsilon, rng, p=0.3):
    d = apart(word, snap=True)
    rare = normalised(np.exp(-epsilon * d / 2) * (np.arange(10) >= 3))
    return rare if d.argmin() >= 3 else p * rare + (1 - p) * np.eye(10)[d.argmin()]


def slow_groups(vectors, size):
    free, groups = list(range(len(vectors))), []
    while len(free) > size + 1:
        d = cdist(vectors[free[:1]], vectors[free])[0]
        groups.append(sorted(free[i] for i in np.argsort(d)[:size]))
        free = [i for i in free if i not in groups[-1]]
    return [*groups, free]


def custext(word, epsilon, rng):
    d = apart(word, snap=True)
    inside = np.isin(np.arange(10), next(g for g in slow_groups(word.vocabulary.vectors, 3) if d.argmin() in g))
    similarity = (d[inside].max() - d) / (d[inside].max() - d[inside].min())
    return normalised(np.exp(epsilon * similarity / 2) * inside)


def random(word, epsilon, rng):
    return normalised(np.exp(epsilon * np.eye(10)[apart(word).argmin()]))


CASES = {
    "laplace": ({}, laplace),
    "mahalanobis": ({"stretch": 0.9}, mahalanobis),
    "vickrey": ({"t": 0.3}, vickrey),
    "tem": ({"beta": 0.4}, tem),
    "santext": ({}, santext),
    "santext+": ({"rare": 0.7}, santext_plus),
    "custext": ({"group_size": 3}, custext),
    "random": ({}, random),
}


def variant(name, sample):
    """A mechanism that makes `name`'s claim and draws by `sample(honest, words, epsilon, rng)`."""
    honest = build_mechanism({"name": name, **CASES[name][0]})

    class Wrong(Mechanism):
        def sample(self, words, epsilon, rng):
            return sample(honest, words, epsilon, rng)

        def guarantee(self, vocabulary, epsilon):
            return honest.guarantee(vocabulary, epsilon)

        def bound(self, words, epsilon):
            return honest.bound(words, epsilon)

    return Wrong()


def test_every_mechanism_is_covered():
    assert CASES.keys() == MECHANISMS.keys()


@pytest.mark.parametrize("epsilon", [0.7, 4])
@pytest.mark.parametrize("name", CASES)
def test_it_has_the_right_distribution_and_keeps_its_bound(name, epsilon):
    settings, reference = CASES[name]
    checks = check_mechanism({"name": name, **settings}, epsilon=epsilon, reference=reference)
    assert checks.passed.to_dict() == {"fresh": True, "bound": True, "distribution": True}, checks.detail


@pytest.mark.parametrize("name", CASES)
def test_an_epsilon_a_quarter_too_large_fails_the_distribution(name):
    wrong = variant(name, lambda honest, words, epsilon, rng: honest.sample(words, 1.25 * epsilon, rng))
    assert not check_mechanism(wrong, reference=CASES[name][1]).passed["distribution"]


@pytest.mark.parametrize("name", CASES)
def test_too_little_noise_fails_the_bound(name):
    wrong = variant(name, lambda honest, words, epsilon, rng: honest.sample(words, 4 * epsilon, rng))
    assert not check_mechanism(wrong).passed["bound"]


@pytest.mark.parametrize("name", CASES)
def test_a_shortcut_for_unknown_words_fails_the_bound(name):
    def sample(honest, words, epsilon, rng):
        return np.where(words.own < 0, 9, honest.sample(words, epsilon, rng))

    assert not check_mechanism(variant(name, sample)).passed["bound"]


def test_renormalised_mahalanobis_noise_is_caught():
    def sample(honest, words, epsilon, rng):
        noise = laplace_noise(len(words), 3, epsilon, rng)
        shaped = noise @ sqrtm(shape(words.vocabulary.vectors))
        shaped *= (np.linalg.norm(noise, axis=1) / np.linalg.norm(shaped, axis=1))[:, None]
        return words.vocabulary.nearest(words.vectors + shaped)

    assert not check_mechanism(variant("mahalanobis", sample), reference=mahalanobis).passed["distribution"]


def test_vickrey_without_the_input_as_a_candidate_is_caught():
    def sample(honest, words, epsilon, rng):
        pair = words.vocabulary.two_nearest(words.vectors + laplace_noise(len(words), 3, epsilon, rng))
        return np.where(pair[:, 0] == words.own, pair[:, 1], pair[:, 0])

    assert not check_mechanism(variant("vickrey", sample)).passed["bound"]


@pytest.mark.parametrize(
    "sample",
    [
        lambda honest, words, epsilon, rng: honest.sample(words, epsilon, np.random.default_rng(42)),
        lambda honest, words, epsilon, rng: honest.sample(words, epsilon, rng)[words.which],
    ],
    ids=["a seed of its own", "one draw for all occurrences"],
)
def test_reused_noise_is_caught(sample):
    assert not check_mechanism(variant("santext", sample)).passed["fresh"]


@pytest.mark.parametrize(("width", "epsilon"), [(1, 0.5), (3, 2), (128, 70)])
def test_the_noise_has_a_gamma_radius_and_an_independent_uniform_direction(width, epsilon):
    noise = laplace_noise(40_000, width, epsilon, np.random.default_rng(1))
    radius = np.linalg.norm(noise, axis=1)
    assert stats.kstest(radius, stats.gamma(width, scale=1 / epsilon).cdf).pvalue > 1e-3
    assert stats.kstest(radius, stats.gamma(width, scale=1.03 / epsilon).cdf).pvalue < 1e-3 or width == 1
    along = noise @ np.full(width, width**-0.5) / radius
    assert abs(stats.spearmanr(radius, along).statistic) < 0.02
    if width == 1:
        assert stats.kstest(noise[:, 0], stats.laplace(scale=1 / epsilon).cdf).pvalue > 1e-3
    else:
        assert stats.kstest((along + 1) / 2, stats.beta((width - 1) / 2, (width - 1) / 2).cdf).pvalue > 1e-3


def test_the_implied_local_epsilon():
    vocabulary = small_vocabulary()
    vectors = vocabulary.vectors.astype(float)

    def local(name, epsilon):
        mechanism = build_mechanism({"name": name, **CASES[name][0]})
        return mechanism.guarantee(vocabulary, epsilon).parameters.get("local_epsilon")

    expected = dict.fromkeys(["laplace", "vickrey", "santext"], 5 * cdist(vectors, vectors).max()) | {
        "mahalanobis": 5 * cdist(vectors, vectors, "mahalanobis", VI=np.linalg.inv(shape(vectors))).max(),
        "tem": 2 * math.log(0.6 * 9 / 0.4),
        "random": 5,
    }
    for name, exact in expected.items():
        assert exact <= local(name, 5) <= exact * 1.002
    assert expected["laplace"] / 50 <= local("tem", 0.1) <= expected["laplace"] / 50 * 1.002
    assert local("santext+", 5) is None and local("custext", 5) is None


def test_a_stated_figure_is_never_rounded_down():
    assert all(x <= rounded_up(x) <= x * 1.0011 for x in np.random.default_rng(0).lognormal(0, 5, 5000))


@pytest.mark.parametrize(("size", "group_size"), [(2, 20), (21, 20), (22, 20), (601, 2), (1001, 20)])
def test_custext_groups_are_the_greedy_ones_and_none_has_one_member(size, group_size):
    vectors = np.random.default_rng(size).normal(size=(size, 8)).astype(np.float32)
    group, members = partition(Vocabulary("v", list(map(str, range(size))), vectors), group_size)
    assert [m.tolist() for m in members] == slow_groups(vectors, group_size)
    assert min(map(len, members)) >= 2 and all((group[m] == n).all() for n, m in enumerate(members))


def test_santext_plus_takes_its_frequent_words_from_the_public_text():
    vocabulary = small_vocabulary().counted(list("jjjiih"))
    words = vocabulary.look_up(["a"] * 5000)
    drawn = draw(build_mechanism({"name": "santext+", "rare": 0.7}), words, 0.1, np.random.default_rng(0))
    assert set(drawn) == set(range(7))


@pytest.mark.parametrize("name", ["santext", "tem", "custext", "laplace"])
def test_each_of_many_distinct_words_gets_its_own_distribution(name):
    rng = np.random.default_rng(0)
    vocabulary = Vocabulary("v", list(map(str, range(5000))), rng.normal(size=(5000, 12)))
    words = vocabulary.look_up(list(map(str, rng.integers(5000, size=20_000))))
    assert (draw(build_mechanism(name), words, 1e4, rng) == words.own).mean() > 0.995


@pytest.mark.parametrize("mechanism", [Mahalanobis(stretch=0), Vickrey(t=0)])
def test_the_limits_that_are_laplace(mechanism):
    assert check_mechanism(mechanism, reference=laplace).passed.all()


def test_a_subclass_claims_nothing_even_if_its_parent_does():
    class Halved(Laplace):
        def sample(self, words, epsilon, rng):
            return super().sample(words, 2 * epsilon, rng)

    assert not Halved().guarantee(small_vocabulary(), 1).formal
    assert list(check_mechanism(Halved()).index) == ["fresh"]


@pytest.mark.parametrize("result", [lambda w: w.own, lambda w: ["secret"] * len(w), lambda w: [0], lambda w: None])
def test_a_sampler_can_return_nothing_but_candidates(result):
    wrong = variant("laplace", lambda honest, words, epsilon, rng: result(words))
    with pytest.raises(PrivlensError, match="Nothing was released"):
        draw(wrong, small_vocabulary().look_up(["a", "secret"]), 1, np.random.default_rng(0))
