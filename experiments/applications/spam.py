"""A personalised spam filter, with every user's weights hashed into one table. The mail is simulated."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy import sparse

import mtkernels as mtk
from experiments.applications.summary import Scores, draw, summarise
from experiments.runner import Run
from mtkernels import kernels, losses, structures

_VOCABULARY, _TOPICS, _WORDS_A_TOPIC, _WORDS_A_MAIL = 20_000, 40, 30, 16
_LABELS = (0, 3, 10, 30, 100, 1000)
_USERS = np.array([200, 200, 100, 40, 20, 4])


class Mail(NamedTuple):
    words: sparse.csr_array
    spam: np.ndarray
    user: np.ndarray


def simulate(labels: np.ndarray, seed: int, n_test: int = 100) -> tuple[Mail, Mail]:
    """Training mail, `labels[u]` from user u, and `n_test` more from every user.

    Half a mail's words come from its topic, and half from the whole vocabulary by Zipf's law. The log-odds that a
    user calls it spam are the topic's, plus that user's strictness, plus their own taste for the topic.
    """
    random, n_users = np.random.default_rng(seed), len(labels)
    topic_words = random.integers(_VOCABULARY, size=(_TOPICS, _WORDS_A_TOPIC))
    log_odds = random.normal(0, 4, _TOPICS) + random.normal(0, 1, (n_users, 1))
    log_odds += random.normal(0, 2.5, (n_users, _TOPICS))
    interests = random.dirichlet(np.full(_TOPICS, 0.2), n_users).cumsum(axis=1)
    zipf = 1 / np.arange(1, _VOCABULARY + 1)

    def mail(counts: np.ndarray) -> Mail:
        user = np.repeat(np.arange(n_users), counts)
        n, half = len(user), _WORDS_A_MAIL // 2
        topic = np.sum(random.random((n, 1)) > interests[user, :-1], axis=1)
        topical = topic_words[topic[:, None], random.integers(_WORDS_A_TOPIC, size=(n, half))]
        words = np.hstack([topical, random.choice(_VOCABULARY, (n, half), p=zipf / zipf.sum())]).ravel()
        entries = np.full(words.size, _WORDS_A_MAIL**-0.5), (np.repeat(np.arange(n), _WORDS_A_MAIL), words)
        spam = log_odds[user, topic] + random.logistic(size=n) > 0
        return Mail(sparse.csr_array(entries, shape=(n, _VOCABULARY)), spam, user)

    return mail(labels), mail(np.full(n_users, n_test))


def filter_model(tasks: structures.Structure, lam: float, n_weights: int) -> mtk.Model:
    hashed = kernels.Hashed(kernels.Linear() + kernels.Constant(0.1), n_weights)
    return mtk.Model(hashed * tasks, losses.Logistic(), lam)


def errors(train: Mail, test: Mail, labels: np.ndarray, n_weights: int) -> Scores:
    """Each filter's % of test mail misjudged, for users with each number of labels."""
    model = partial(filter_model, n_weights=n_weights)
    choose = partial(mtk.cross_validate, folds=2, tol=1e-3)
    data, evened = mtk.Data.from_long(*train), mtk.Data.from_long(*train, weight="per_task")
    searches = {
        "personalised": choose(
            lambda mu, lam: model(structures.SharedMean(mu), lam), data, mu=[0.3, 1, 3], lam=[0.3, 0.1, 0.03]
        ),
        "one filter for all": choose(partial(model, structures.Common()), data, lam=[1, 0.3, 0.1, 0.03]),
        "one filter, users weighted equally": choose(
            partial(model, structures.Common()), evened, lam=[0.03, 0.01, 0.003, 0.001]
        ),
        # A vanishing shared part leaves users on their own, and gives one with no labels an answer.
        "a filter each": choose(partial(model, structures.SharedMean(np.inf)), data, lam=[0.1, 0.03, 0.01, 0.003]),
    }
    wrong = {name: (mtk.predict(cv.fit, test.words, test.user) > 0) != test.spam for name, cv in searches.items()}
    groups = [labels[test.user] == count for count in np.unique(labels)]
    return {name: np.array([100 * each[group].mean() for group in groups]) for name, each in wrong.items()}


def experiment(run: Run) -> dict[str, Any]:
    users, n_weights = _USERS // (4 if run.quick else 1), 2**18
    labels = np.repeat(_LABELS, users)
    seeds = run.each(range(run.seed, run.seed + (2 if run.quick else 4)), "spam")
    summary = summarise([errors(*simulate(labels, seed), labels, n_weights) for seed in seeds])

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    ax = figure.subplots()
    draw(ax, _LABELS, summary)
    ax.set(title="Simulated spam filter", xlabel="mails that the user has labelled", ylabel="test error, %")
    run.save(figure, "spam")
    sizes = {"hashed_weights": n_weights, "unhashed_weights": len(labels) * _VOCABULARY}
    return {"labels": _LABELS, "users": users, **sizes, "test_error": summary}
