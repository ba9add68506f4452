"""The data term of linear tasks as a cvxpy expression in their T×d weights."""

import cvxpy as cp
import numpy as np
from oracles import _entries, loss_expression

import mtkernels as mtk


def data_term(loss, data, W):
    X, row, task = _entries(data)
    f = cp.reshape(cp.sum(cp.multiply(X[row], W[task]), axis=1), data.y.shape, order="C")
    return cp.sum(cp.multiply(data.weight, loss_expression(loss, np.asarray(data.y, float), f)))


def weights(fit, term=0):
    return mtk.predict_terms(fit, np.eye(fit.n_columns))[term].T
