"""The scores that the papers report. Truth comes first, then the prediction."""

from typing import NamedTuple

import numpy as np
from scipy import stats


def explained_variance(y: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """100 · (1 - MSE / variance of y), with all tasks' rows pooled. Leading axes of `prediction` are kept."""
    return 100 * (1 - np.mean((prediction - y) ** 2, axis=-1) / np.var(y))


def normalized_mse(Y: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """Each column's MSE over its variance, averaged over the columns of the (n, T) array Y."""
    return np.mean(np.mean((prediction - Y) ** 2, axis=-2) / np.var(Y, axis=0), axis=-1)


def mean_auc(y: np.ndarray, score: np.ndarray, task: np.ndarray) -> float:
    """The area under each task's ROC curve, in %, averaged over tasks. The positive class is y > 0."""
    areas = []
    for label in np.unique(task):
        positive, scores = y[task == label] > 0, score[task == label]
        if positive.all() or not positive.any():
            raise ValueError(f"Task {label} has rows of one class only, so it has no AUC.")
        mean_rank = stats.rankdata(scores)[positive].mean()
        areas.append((mean_rank - (positive.sum() + 1) / 2) / (~positive).sum())
    return float(100 * np.mean(areas))


def conjoint_rmse(true_weights: np.ndarray, weights: np.ndarray, n_levels: int = 4) -> float:
    """The RMSE of a person's partworths, averaged over people; both arguments are (people, d).

    Choices fix neither an attribute's offset nor, for an SVM, the scale. So each attribute is centred and
    each person's partworths are scaled to a mean absolute value of 1.
    """

    def normalize(w: np.ndarray) -> np.ndarray:
        by_attribute = w.reshape(len(w), -1, n_levels)
        centred = (by_attribute - by_attribute.mean(axis=-1, keepdims=True)).reshape(w.shape)
        size = np.abs(centred).mean(axis=-1, keepdims=True)
        return centred / np.where(size > 0, size, 1)

    return float(np.sqrt(np.mean((normalize(weights) - normalize(true_weights)) ** 2, axis=-1)).mean())


def hit_error(choice: np.ndarray, utility: np.ndarray) -> float:
    """The % of (winner, loser) pairs that (questions, options) utilities misorder; ties count half."""
    margin = utility[np.arange(len(choice)), choice, None] - utility
    # The winner's margin over itself is 0, and so adds nothing to the sum of signs.
    return float(50 * (1 - np.sign(margin).sum() / (utility.size - len(choice))))


def hit_rate(choice: np.ndarray, utility: np.ndarray) -> float:
    """The % of questions whose chosen option has the highest utility, or probability."""
    return float(100 * np.mean(utility.argmax(axis=-1) == choice))


def choice_log_likelihood(choice: np.ndarray, probability: np.ndarray) -> float:
    """The mean log of the probability given to the chosen option."""
    return float(np.log(probability[np.arange(len(choice)), choice]).mean())


class PairedTest(NamedTuple):
    difference: float
    standard_error: float
    p_value: float


def paired_test(first: np.ndarray, second: np.ndarray) -> PairedTest:
    """A two-sided paired t-test of first - second, given two methods' scores on the same repeats.

    Splits of one data set overlap, so there the p-value is optimistic.
    """
    if np.ndim(first) != 1 or np.shape(first) != np.shape(second) or len(first) < 2:
        raise ValueError("A paired test needs two equally long lists of at least two scores.")
    differences = np.subtract(first, second)
    mean, error = float(differences.mean()), float(stats.sem(differences))
    if error == 0:
        return PairedTest(mean, 0.0, float(mean == 0))
    return PairedTest(mean, error, float(2 * stats.t.sf(abs(mean) / error, len(differences) - 1)))
