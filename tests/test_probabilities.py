"""`MSVMClassifier(probability=True)` gives honest probabilities, and the same labels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.metrics import log_loss
from sklearn.metrics.pairwise import rbf_kernel

from msvm_crda_extras import MSVMClassifier, MSVMClassifierCV
from tests.strategies import blobs

X, y = blobs(90, 4, 3)


def calibrated(**options):
    return MSVMClassifier(probability=True, **options)


@pytest.mark.compiled
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("K", [2, 4])
def test_the_log_loss_is_near_that_of_the_true_posterior(K, kernel):
    y, means = np.arange(4000) % K, 2 * np.eye(K)
    X = np.random.default_rng(0).normal(size=(4000, K)) + means[y]
    found = calibrated(kernel=kernel).fit(X[:600], y[:600]).predict_proba(X[600:])
    least = log_loss(y[600:], softmax(X[600:] @ means, axis=1))
    assert log_loss(y[600:], found) < (1.05 if kernel == "linear" else 1.25) * least


@pytest.mark.parametrize("labels", [y + 1, np.array([*"abc"])[y], y > 0], ids=["1 to 3", "a", "2"])
@pytest.mark.parametrize("lmd", ["auto", 1e4])
def test_the_likeliest_class_is_the_one_predicted_without_probabilities(labels, lmd):
    model = calibrated(lmd=lmd).fit(X, labels)
    with np.errstate(all="raise"):
        found = model.predict_proba(np.r_[X, 1e4 * X])[:90]
    assert_allclose(found.sum(axis=1), 1)
    plain = MSVMClassifier(lmd=lmd).fit(X, labels)
    assert_array_equal(model.classes_[found.argmax(axis=1)], plain.predict(X))


def test_folds_without_an_error_leave_some_doubt():
    X, y = blobs(30, 4, 3, 9.0)
    claimed = calibrated().fit(X, y).predict_proba(X).max(axis=1)
    assert 0.95 < np.median(claimed) < 0.995


def test_labels_that_were_learnt_by_heart_give_no_confidence():
    X, y = np.random.default_rng(0).normal(size=(400, 300)), np.arange(400) % 2
    model = calibrated().fit(X[:200], y[:200])
    assert model.score(X[:200], y[:200]) == 1
    assert model.predict_proba(X[200:]).max(axis=1).mean() < 0.6


def test_the_weights_count_in_the_temperature():
    plain = calibrated().fit(X, y).predict_proba(X)
    wrong = np.r_[X, X], np.r_[y, (y + 1) % 3]
    assert_array_equal(calibrated().fit(*wrong, np.repeat([1, 0], 90)).predict_proba(X), plain)
    slight = calibrated().fit(*wrong, np.repeat([1, 1e-6], 90)).predict_proba(X)
    assert abs(slight - plain).mean() < 0.03


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 1], [0, 0, 1, 1, 2], [0] * 9 + [1, 2, 2]])
def test_classes_of_one_or_two_samples(labels):
    few = X[: len(labels)]
    model = calibrated().fit(few, labels)
    assert_array_equal(model.predict_proba(few).argmax(axis=1), model.predict(few))


def test_each_form_of_a_kernel_and_a_path_give_one_temperature():
    w, options = np.arange(90) % 4, {"epsilon": 0, "gamma": 1 / 4}
    expected = calibrated(kernel="rbf", **options).fit(X, y, w).predict_proba(X)
    for kernel, table in (rbf_kernel, X), ("precomputed", rbf_kernel(X)):
        _, model = calibrated(kernel=kernel, **options).fit_path(table, y, [1, "auto"], w)
        assert_allclose(model.predict_proba(table), expected, atol=1e-4)


def test_in_a_search():
    grid = {"lmd": [1e-2, 1e3], "probability": [True]}
    search = MSVMClassifierCV(grid, cv=2, scoring="neg_log_loss")
    assert hasattr(search, "predict_proba")
    assert not hasattr(MSVMClassifierCV(), "predict_proba")
    expected = calibrated(lmd=1e-2).fit(X, y).predict_proba(X)
    assert_array_equal(search.fit(X, y).predict_proba(X), expected)


def test_a_temperature_does_not_outlive_its_fit():
    model = calibrated().fit(X, y).set_params(probability=False).fit(X, y > 0)
    assert not hasattr(model.set_params(probability=True), "predict_proba")
