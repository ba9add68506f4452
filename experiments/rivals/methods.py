"""Each method takes training and test rows, chooses its settings on the first, and predicts the second."""

import warnings
from collections.abc import Callable
from types import ModuleType

import numpy as np
from scipy.special import softmax

import mtkernels as mtk
from mtkernels import estimators, kernels, losses, recipes, structures
from mtkernels.datasets import Dataset

Method = Callable[[Dataset, Dataset], np.ndarray]


def _table(rows: Dataset) -> np.ndarray:
    return np.column_stack([rows.task, rows.X])


def _two_classes(rows: Dataset) -> bool:
    return len(np.unique(rows.y)) == 2


def default(train: Dataset, test: Dataset) -> np.ndarray:
    """The library with no settings, on unscaled data."""
    if train.layout == "choices":
        data = train.data()
        return recipes.hierarchical_choice(data).posterior(data).probabilities(test.X, test.task)
    if train.layout == "wide":
        return estimators.MultiTaskRegressor().fit(train.X, train.y).predict(test.X)
    if _two_classes(train):
        return estimators.MultiTaskClassifier(task=0).fit(_table(train), train.y).decision_function(_table(test))
    return estimators.MultiTaskRegressor(task=0).fit(_table(train), train.y).predict(_table(test))


def linear(tasks: structures.Structure, train: Dataset, test: Dataset) -> np.ndarray:
    """Ridge or logistic regression on centred inputs. Cross-validation sets the shrinkage, and whether to scale."""
    loss, level = (losses.Logistic(), 0.0) if _two_classes(train) else (losses.Squared(), train.y.mean())
    shift, scale = train.X.mean(axis=0), np.where(np.ptp(train.X, axis=0) > 0, train.X.std(axis=0), 1)

    def model(power: float, intercept: float, lam: float) -> mtk.Model:
        return mtk.Model((kernels.Linear(scale**-power) + kernels.Constant(intercept)) * tasks, loss, lam)

    data = mtk.Data.from_long(train.X - shift, train.y - level, train.task)
    grid = {"power": [0, 2], "intercept": [1, 10, 100], "lam": np.logspace(2.5, -1.5, 9)}
    search = mtk.cross_validate(model, data, tol=1e-4, **grid)
    return level + mtk.predict(search.fit, test.X - shift, test.task)


def logit(tasks: structures.Structure, train: Dataset, test: Dataset) -> np.ndarray:
    def model(lam: float) -> mtk.Model:
        return mtk.Model(kernels.Linear() * tasks, losses.Choice(), lam)

    search = mtk.cross_validate(model, train.data(), lam=np.logspace(1, -1.5, 6), tol=1e-4)
    return softmax(mtk.predict(search.fit, test.X, test.task), axis=-1)


def each_output(train: Dataset, test: Dataset) -> np.ndarray:
    """The default regressor on one output at a time."""
    return np.column_stack([estimators.MultiTaskRegressor().fit(train.X, y).predict(test.X) for y in train.y.T])


def one_surface(train: Dataset, test: Dataset) -> np.ndarray:
    """One RBF function for all the standardised outputs, tuned on the evidence."""

    def model(lengthscale: float, lam: float) -> mtk.Model:
        return mtk.Model(kernels.RBF(lengthscale) * structures.Common(), lam=lam)

    pooled = estimators.MultiTaskRegressor(model=model, start={"lengthscale": 0.1, "lam": 1.0})
    return pooled.fit(train.X, train.y).predict(test.X)


def trees(peer: ModuleType, train: Dataset, test: Dataset) -> np.ndarray:
    return peer.predict(peer.fit(train.X, train.y, train.task, classification=_two_classes(train)), test.X, test.task)


def independent_slopes(peer: ModuleType, train: Dataset, test: Dataset) -> np.ndarray:
    return peer.fit_predict(train.X, train.y, train.task, test.X, test.task, classification=_two_classes(train))


def five_slopes(peer: ModuleType, train: Dataset, test: Dataset) -> np.ndarray:
    return np.sum(test.X * peer.fit_school(train.X, train.y, train.task).weights[test.task], axis=1)


def correlated_slopes(peer: ModuleType, train: Dataset, test: Dataset) -> np.ndarray:
    fit = peer.fit(train.X, train.y, train.task, random_columns=range(train.X.shape[1]))
    return np.sum(test.X * fit.weights[test.task], axis=1)


def shared_inputs(peer: ModuleType, train: Dataset, test: Dataset) -> np.ndarray:
    return peer.fit_predict_shared_inputs(train.X, train.y, test.X)


def coregionalised(peer: ModuleType, train: Dataset, test: Dataset, n_terms: int) -> np.ndarray:
    return peer.fit_predict_coregionalized(train.X, train.y, test.X, n_terms=n_terms)


def kernel_ridge(peer: ModuleType, train: Dataset, test: Dataset) -> np.ndarray:
    """Each output takes the length scale with its best cross-validated score."""
    tried = [peer.fit_predict(train.X, train.y, test.X, lengthscale=scale) for scale in (4, 8, 16, 32, 64)]
    best = np.argmax([each.scores for each in tried], axis=0)
    return np.choose(best, [each.prediction for each in tried])


def hierarchical_bayes(peer: ModuleType, train: Dataset, test: Dataset) -> np.ndarray:
    posterior = peer.fit(train.X, train.y, train.task)
    if posterior.r_hat > 1.05 or posterior.divergences:
        warnings.warn(f"R-hat {posterior.r_hat:.3f}, {posterior.divergences} divergences", stacklevel=1)
    return peer.probabilities(posterior, test.X, test.task)
