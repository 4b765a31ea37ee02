"""CRDA on large and sparse data: screening, marker panels and AnnData."""

import runpy
from pathlib import Path
from unittest.mock import patch

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import crda_numba
from crda_numba import crda, crda_regparam
from msvm_crda_extras import CRDAClassifier
from tests.memory import peak
from tests.strategies import blobs, expression_data, seeds

few = settings(max_examples=max(3, settings().max_examples // 5))


def screened_to(size):
    """Make small data count as large."""
    return patch.multiple(crda_numba, _LARGE=size, _LONGEST=size)


def cells(n, p, shares, seed=0):
    """Return logged counts and types, each of which makes far more of ten genes of its own."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.searchsorted(np.cumsum(shares), (np.arange(n) + 0.5) / n))
    rates = np.where(np.arange(p) // 10 == y[:, None], 1.0, 0.1)
    return sparse.csr_array(np.log1p(rng.poisson(rates))), y


@few
@given(seeds, st.integers(2, 3))
def test_screening_leaks_nothing(seed, G):
    """Screened once for all folds, such noise would give a held-out error far below chance."""
    rng, y = np.random.default_rng(seed), np.arange(60) % G
    with screened_to(16):
        fits = [crda(rng.normal(size=(1000, 60)), y, selection="backward") for _ in range(4)]
    assert all(fit.kgrid[-1] == 16 for fit in fits)
    assert np.mean([fit.cverr.mean() for fit in fits]) == pytest.approx(1 - 1 / G, abs=0.2)


@few
@given(expression_data(), st.sampled_from([8, 1000]), st.sampled_from(["threshold", "backward"]))
def test_sparse_and_dense_data_give_one_model(problem, screen, selection):
    X, y, folds = problem
    X[1:] = np.maximum(X[1:], 0)
    X = np.vstack([X, np.zeros(y.size), np.full(y.size, 0.1)])
    forms = X, sparse.csc_array(X)
    with screened_to(screen):
        dense, model = (crda(form, y, folds=folds, selection=selection) for form in forms)
    assert_array_equal(model.features, dense.features)
    assert_array_equal(model.cverr, dense.cverr)
    assert_allclose(model.predict_proba(forms[1]), dense.predict_proba(X), atol=1e-6)
    assert crda_regparam(forms[1], False) == pytest.approx(crda_regparam(X, False), abs=1e-10)


@pytest.mark.parametrize("scale", [False, True])
def test_a_screened_fit_is_the_fit_to_the_features_that_passed(scale):
    X, y = blobs(90, 200, 3, 0.3)
    with screened_to(20):
        result = crda(X.T, y, kgrid=8, scale=scale, selection="backward")
        longer = crda(X.T, y, kgrid=150, scale=scale, selection="backward")
    passed = np.sort(result.Ind[:20])
    alone = crda(X.T[passed], y, kgrid=8, scale=scale, selection="backward")
    assert_array_equal(result.features, passed[alone.features])
    assert_allclose(result.B[passed], alone.B)
    assert sorted(result.Ind) == list(range(200))
    assert np.count_nonzero(longer.B.any(axis=1)) == 150


def test_screening_finds_a_feature_in_a_small_unit():
    X, y = blobs(200, 300, 2, 0)
    X[:, 7] = 1e-4 * (X[:, 7] + 5 * y)
    with screened_to(20):
        assert crda(X.T, y, selection="backward").features[0] == 7


def test_only_large_data_are_screened_and_the_default_list_has_a_ceiling():
    assert crda_numba._screen_size(50_000, 500, None) == 50_000
    assert crda_numba._screen_size(10**6, 500, None) == 512
    assert crda_numba._screen_size(20_000, 10**5, None) == 1024
    X, y = blobs(20, 3000, 2, 0.2)
    assert crda(X.T, y, selection="backward").kgrid[-1] == 750


@pytest.mark.compiled
def test_a_rare_type_gets_its_share_of_a_panel_and_does_not_set_the_temperature():
    X, y = cells(1600, 700, [0.5, 0.3, 0.19, 0.01])
    X = sparse.diags_array(np.where(y == 3, 4.0, 1)) @ X  # the rare cells' scores are wild
    model = CRDAClassifier(K=20).fit(X[:1000], y[:1000])
    panels = pd.DataFrame(model.result_.summary())
    assert panels["marks"].value_counts().tolist() == [5] * 4
    assert np.mean(panels["feature"] // 10 == panels["marks"]) > 0.8
    confidence = model.predict_proba(X[1000:]).max(axis=1).mean()
    assert confidence == pytest.approx(model.score(X[1000:], y[1000:]), abs=0.07)


def test_al_has_a_floor_unless_it_is_given():
    X = sparse.random(300, 60, density=0.02, random_state=0)
    y = np.arange(60) % 2
    assert crda(X, y, scale=False).regparam < 0.1
    assert crda(X, y, selection="backward").regparam == 0.3
    assert crda(X, y, al=0.1, selection="backward").regparam == 0.1


@pytest.mark.compiled
def test_large_sparse_data_stay_sparse():
    rng, n = np.random.default_rng(0), 9000
    y, columns = np.arange(n) % 3, rng.integers(3, 30_000, (n, 20))
    columns[:, 0] = y
    X = sparse.csr_array((rng.random(20 * n) + 1, columns.ravel(), np.arange(n + 1) * 20))
    model = CRDAClassifier(K=3, cv=2, scale=False)
    assert peak(lambda: model.fit(X, y)) < 8 * n * 30_000 / 20
    assert model.score(X, y) == 1


@pytest.fixture
def adata():
    X, y = cells(90, 50, [0.4, 0.3, 0.3])
    obs = pd.DataFrame({"type": pd.Categorical.from_codes(y, list("abc"))}).rename("cell {}".format)
    var = pd.DataFrame(index=[f"G{j}x" for j in range(50)])
    return anndata.AnnData(sparse.csr_matrix(X, dtype="float32"), obs, var)


@pytest.mark.parametrize("dense", [False, True])
def test_an_anndata_gives_its_values_and_names(adata, dense):
    adata.X = adata.X.toarray() if dense else adata.X
    y, frame = adata.obs["type"], adata.to_df()
    model, expected = (CRDAClassifier(K=6).fit(form, y) for form in (adata, frame))
    names = model.get_feature_names_out()
    assert_array_equal(names, expected.get_feature_names_out())
    for cohort in adata, adata[:, names[::-1]], frame:
        assert_allclose(model.predict_proba(cohort), expected.predict_proba(frame))
        assert model.score(cohort, y) == expected.score(frame, y)
    assert model.transform(adata[:5]).shape == (5, 6)
    assert_array_equal(
        CRDAClassifier(K=6).fit(frame.values, y).predict(adata), model.predict(adata)
    )
    with pytest.raises(ValueError, match=f"lacks 1 of the 6 .*{names[0]}.*'mean'"):
        model.predict(adata[:, names[1:]])
    for call in model.fit, model.score:
        with pytest.raises(ValueError, match="different orders"):
            call(adata, y[::-1])


def test_an_anndata_that_is_on_disk_or_empty(adata, tmp_path):
    y = adata.obs["type"]
    model = CRDAClassifier(K=6).fit(adata, y)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    for X, remedy in (backed, "to_memory"), (anndata.AnnData(None, adata.obs, adata.var), "layer"):
        for call in model.fit, model.score:
            with pytest.raises(ValueError, match=remedy):
                call(X, y)
    backed.file.close()


@pytest.mark.compiled
def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    runpy.run_path(str(Path(__file__).parent.parent / "examples" / "markers.py"))["main"]()
    plt.close("all")
    assert "Accuracy on 500 new cells: 9" in capsys.readouterr().out
    assert pd.read_csv("panels.csv")["marks"].value_counts().tolist() == [5] * 4
    assert pd.read_csv("model.csv").shape == (21, 6)
    assert Path("markers.png").exists()
