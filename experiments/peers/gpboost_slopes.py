"""A linear model with a random intercept and an independent random slope on each feature, by GPBoost."""

import gpboost
import numpy as np

from experiments.peers._arrays import Scaler


def fit_predict(
    X: np.ndarray,
    y: np.ndarray,
    task: np.ndarray,
    X_new: np.ndarray,
    task_new: np.ndarray,
    *,
    classification: bool = False,
    threads: int = 1,
) -> np.ndarray:
    """Predicted values, or log-odds for classification, with every variance set by maximum likelihood.

    Features are standardised, and constant ones give way to the model's own intercept.
    """
    varies = np.ptp(X, axis=0) > 0
    scaler = Scaler.of(X[:, varies])
    slopes, new_slopes = scaler.apply(X[:, varies]), scaler.apply(X_new[:, varies])
    model = gpboost.GPModel(
        likelihood="bernoulli_logit" if classification else "gaussian",
        group_data=task,
        group_rand_coef_data=slopes,
        ind_effect_group_rand_coef=[1] * slopes.shape[1],
        # With one grouping the system is block diagonal, so a sparse factorisation is exact and cheap.
        matrix_inversion_method="cholesky",
        num_parallel_threads=threads,
    )
    model.fit((y > 0).astype(float) if classification else y, X=np.insert(slopes, 0, 1.0, axis=1))
    return model.predict(
        group_data_pred=task_new,
        group_rand_coef_data_pred=new_slopes,
        X_pred=np.insert(new_slopes, 0, 1.0, axis=1),
        predict_response=False,
    )["mu"]
