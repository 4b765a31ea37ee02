"""pandas, polars, pyarrow and AnnData behave alike, in both modules and all the estimators."""

import pickle

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import GroupKFold

import crda_numba as crda
import msvm_numba as msvm
from msvm_crda_extras import CRDAClassifier, MSVMClassifier, MSVMClassifierCV
from tests.calls import clean, readers
from tests.memory import peak
from tests.strategies import blobs

X, y = blobs(60, 4, 3)
IDS = [f"s{i}" for i in range(60)]
MIXED = pd.DataFrame(X, IDS, [*"abcd"]).assign(e=X[:, 0] > 0)
LIBRARIES = {
    "pandas": lambda table: table,
    "nullable": lambda table: table.convert_dtypes(),
    "Arrow-backed": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "pyarrow": lambda table: pa.Table.from_pandas(table, preserve_index=False),
}
FITTERS = {
    "msvm_fit": msvm.msvm_fit,
    "MSVM": lambda *data: MSVMClassifier().fit(*data),
    "CV": lambda *data: MSVMClassifierCV({"lmd": [0.1]}, cv=2).fit(*data),
    "CRDA": lambda *data: CRDAClassifier().fit(*data),
}
each_library = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)
each_fitter = pytest.mark.parametrize("fit", FITTERS.values(), ids=FITTERS)


@each_library
@each_fitter
def test_a_table_gives_the_arrays_model_and_its_names_are_checked(fit, convert):
    array = MIXED.to_numpy(float)
    model, plain = fit(convert(MIXED), y), fit(array, y)
    for table in convert(MIXED), MIXED:
        assert_allclose(model.decision_function(table), plain.decision_function(array), atol=1e-9)
    assert len(pickle.dumps(model)) < len(pickle.dumps(plain)) + 1000  # it keeps no training data
    backwards = convert(MIXED.iloc[:, ::-1])
    if isinstance(model, CRDAClassifier):  # which matches by name
        assert_allclose(model.decision_function(backwards), model.decision_function(MIXED))
    else:
        with pytest.raises(ValueError, match="'e' where the training data had 'a'"):
            model.predict(backwards)


@each_library
def test_crda_reads_the_same_tables(convert):
    table = pd.DataFrame(X.T, columns=IDS).assign(s0=X[0] > 0)
    assert_allclose(crda.crda(convert(table), y).B, crda.crda(table.to_numpy(float), y).B)


@each_library
@each_fitter
@pytest.mark.parametrize(("column", "dtype"), [("c", float), ("e", "boolean")])
def test_the_first_missing_value_is_named(fit, convert, column, dtype):
    table = MIXED.astype({column: dtype})
    table.loc[["s7", "s9"], column] = None
    cause = rf"missing.*row 7\b.*column \d \('{column}'\)"
    for call in lambda table: fit(table, y), fit(MIXED, y).predict:
        with pytest.raises((ValueError, TypeError), match=cause):
            call(convert(table))


@pytest.mark.parametrize("form", [np.asarray, np.ma.masked_invalid, sparse.csc_array])
def test_the_first_missing_value_of_an_array_is_placed(form):
    table = np.maximum(X, 0)
    table[7, 2] = table[9, 0] = np.nan
    with pytest.raises(ValueError, match="row 7, column 2;"):
        msvm.msvm_fit(form(table), y)


@each_library
@each_fitter
def test_a_column_of_text_is_refused(fit, convert):
    with pytest.raises((TypeError, ValueError), match=r"real numbers|string"):
        fit(convert(MIXED.assign(e="high")), y)


@pytest.mark.parametrize("fit", ["MSVM", "CV"])
def test_a_table_of_sparse_columns_stays_sparse(fit):
    matrix = sparse.random(2000, 500, 0.002, "csr", random_state=0)
    table = pd.DataFrame(matrix.toarray()).astype(pd.SparseDtype(float, 0))
    labels = np.arange(2000) % 2
    model = FITTERS[fit](table, labels)
    assert_allclose(model.coef_, FITTERS[fit](matrix, labels).coef_)
    assert peak(lambda: model.predict(table)) < 2e6  # dense, it takes 8e6


@each_fitter
def test_a_name_that_occurs_twice(fit):
    table = pd.DataFrame(X, columns=[*"abca"])
    assert_allclose(fit(table, y).decision_function(table), fit(X, y).decision_function(X))


@each_library
@each_fitter
def test_floats_beside_booleans_do_not_become_python_objects(fit, convert):
    model, table = fit(MIXED, y), convert(pd.concat([MIXED] * 500, ignore_index=True))
    floats = 8 * 5 * len(table)
    assert peak(lambda: model.predict(table)) < 4 * floats  # as objects they alone take more


@pytest.mark.parametrize("form", [pl.Series, pa.array, lambda v: pa.chunked_array([v])])
@each_fitter
def test_labels_from_polars_and_pyarrow(fit, form):
    labels = np.array(["one", "two", "three"])[y]
    assert_array_equal(fit(X, form(labels.tolist())).predict(X), fit(X, labels).predict(X))


def test_xarray_keeps_its_names():
    """It is what `rdata` makes of an R matrix."""
    table = MIXED.iloc[:, :4]
    model, expected = (
        CRDAClassifier(K=2).fit(form, y) for form in (xarray.DataArray(table), table)
    )
    kept = model.result_.summary()["feature"]
    assert_array_equal(kept, expected.result_.summary()["feature"])
    assert_array_equal(crda.crda(xarray.DataArray(table.T), y).feature_names, table.columns)
    assert_array_equal(model.predict(xarray.DataArray(table[kept])), expected.predict(table))
    with pytest.raises(ValueError, match="has feature 'd'"):
        MSVMClassifier().fit(xarray.DataArray(table), y).predict(table.iloc[:, ::-1])


def test_an_array_of_the_kept_features_alone_is_told_to_bring_names():
    model = CRDAClassifier(K=2).fit(MIXED, y)
    with pytest.raises(ValueError, match="only the kept features, pass a table with their names"):
        model.predict(X[:, :2])


@pytest.mark.parametrize("name", ["X", "Xt", "Z"])
def test_anndata_in_the_modules(name):
    data = anndata.AnnData(clean()[name])
    view = data[:, :].X
    assert type(view) is not np.ndarray
    for label, call in readers(name):
        assert_allclose(call(clean() | {name: view}), call(clean()), err_msg=label)
        with pytest.raises(TypeError, match=r"AnnData.*\.X"):
            call(clean() | {name: data})


@pytest.mark.parametrize("name", ["msvm_fit", "MSVM", "CV"])
def test_anndata_in_gensvm(name):
    fit = FITTERS[name]
    data = anndata.AnnData(X)
    model = fit(data[:50].X, y[:50])
    assert_array_equal(model.predict(data[50:].X), fit(X[:50], y[:50]).predict(X[50:]))
    for call in lambda: fit(data, y), lambda: model.predict(data):
        with pytest.raises(TypeError, match=r"AnnData.*\.X"):
            call()


LABELS = pd.Series(y, IDS)
IN_ORDER = {
    **FITTERS,
    "crda": lambda table, labels: crda.crda(table.T, labels),
    "CRDA0": lambda table, labels: crda.CRDA0(None, table.T, labels),
    "rho": lambda table, labels: msvm.msvm_fit(table, y, rho=labels + 1),
    "sample_weight": lambda table, labels: MSVMClassifier().fit(table, y, labels + 1),
    "groups": lambda table, labels: MSVMClassifierCV(cv=GroupKFold(3)).fit(table, y, groups=labels),
    **{
        f"{name} score": lambda table, labels, name=name: FITTERS[name](table, y).score(
            table, labels
        )
        for name in ("MSVM", "CV", "CRDA")
    },
}


@pytest.mark.parametrize("call", IN_ORDER.values(), ids=IN_ORDER)
def test_the_same_ids_in_another_order_are_refused(call):
    call(MIXED, LABELS)
    for shuffled in LABELS[::-1], LABELS[::-1].to_frame():
        with pytest.raises(ValueError, match=r"different orders.*'s0'.*'s59'"):
            call(MIXED, shuffled)


@each_fitter
def test_integers_and_unrelated_ids_pair_by_position(fit):
    expected = fit(MIXED, y).decision_function(MIXED)
    for table, labels in [
        (MIXED.reset_index(drop=True), pd.Series(y, range(59, -1, -1))),
        (MIXED, LABELS.add_prefix("other ")),
    ]:
        assert_array_equal(fit(table, labels).decision_function(MIXED), expected)


def test_one_sparse_row_of_zeros():
    fit = msvm.msvm_fit(X, y)
    for row in sparse.coo_array(np.zeros(4)), sparse.csr_array((1, 4)):
        assert fit.predict(row).tolist() == fit.predict(np.zeros(4)).tolist()


@pytest.mark.compiled
@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array])
def test_predicting_many_rows_of_many_classes_takes_little_memory(form):
    model = MSVMClassifier(lmd=0.1).fit(*blobs(400, 3, 200))
    fit, rows = model.result_, np.random.default_rng(0).normal(size=(100_000, 3)).round(1)
    table = form(rows)
    expected = fit.predict(form(rows[::50]))
    for predict in fit.predict, model.predict, lambda X: msvm.msvm_predict(X, fit.W, fit.t) - 1:
        assert peak(lambda predict=predict: predict(table)) < 40e6  # all the scores take 160e6
        assert_array_equal(predict(table)[::50], expected)
    scores = (rows[:12_000] @ fit.W + fit.t) @ msvm.SimplexGen(200).T
    assert_allclose(fit.decision_function(table[:12_000]), scores, atol=1e-6)
