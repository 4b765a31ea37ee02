"""Data as `loadmat`, R, pandas and sparse pipelines give it has the result of clean data."""

import copy
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import crda_numba as crda
import msvm_numba as msvm
from tests.calls import TAKES_POSITIONS, clean, frame, readers

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(bytearray(b"0" + array.tobytes()), array.dtype, offset=1).reshape(
        array.shape
    )


def repeated_entries(table, dtype=float):
    """Return a CSR matrix that holds each value as two unsorted entries."""
    n, m = table.shape
    data = np.c_[table // 2, table - table // 2][:, ::-1].astype(dtype)
    columns = np.tile(np.arange(m)[::-1], 2 * n)
    return sparse.csr_matrix((data.ravel(), columns, np.arange(n + 1) * 2 * m), (n, m))


LAYOUTS = {
    "Fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda a: a.astype(">f8"),
    "long double": lambda a: a.astype(np.longdouble),
    "object": lambda a: a.astype(object),
    "Decimal": lambda a: np.vectorize(Decimal)(a.astype(float)),
    "np.matrix": np.matrix,
    "lists": lambda a: a.tolist(),
    "unmasked": lambda a: np.ma.array(a, mask=False),
}
TABLES = {
    **{t: lambda a, t=t: a.astype(t) for t in ("uint8", "int16", "int64", "float16", "float32")},
    "DataFrame": frame,
    "nullable DataFrame": lambda a: frame(a).convert_dtypes(),
}
VECTORS = {
    "column": lambda v: v[:, None],
    "row": lambda v: v[None],
    "uint8": lambda v: v.astype("uint8"),
    "whole floats": lambda v: v.astype("float32"),
    "tuple": tuple,
    "Series": lambda v: pd.Series(v, index=np.arange(v.size)[::-1], dtype="Int64"),
    "one-column DataFrame": frame,
}
SCALARS = {
    "1 x 1": lambda x: np.array([[x]]),
    "float32": np.float32,
    "float": float,
    "0-d": np.array,
}
LABELS = {
    "strings": lambda y: [f"type {k}" for k in y],
    "bytes": lambda y: y.astype("S"),
    "string Series": lambda y: pd.Series(y).astype("string"),
    "padded categorical": lambda y: pd.Categorical(y.astype(str), ["3", "unused", "1", "2"]),
    "0-based": lambda y: y - 1,
    "negative, with gaps": lambda y: y**2 - 5,
    "beyond float64's integers": lambda y: y + 2**60,
}


def read_only_csr(array):
    matrix = sparse.csr_array(array, dtype=float)
    for part in matrix.data, matrix.indices, matrix.indptr:
        part.flags.writeable = False
    return matrix


SPARSE = {
    **{
        f: lambda a, f=f: sparse.coo_array(a).asformat(f)
        for f in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia")
    },
    "read-only": read_only_csr,
    "uint8 matrix": lambda a: sparse.csr_matrix(a.astype("uint8")),
    "repeated entries": repeated_entries,
}


def assert_same_results(names, form, skip=()):
    """Change the form of some arguments in every call that takes them, and see them untouched."""
    for label, call in readers(*names):
        if label not in skip:
            changed = clean() | {name: form(clean()[name]) for name in names}
            before = copy.deepcopy(changed)
            assert_allclose(call(changed), call(clean()), rtol=1e-8, atol=1e-12, err_msg=label)
            for name in names:
                assert_unchanged(changed[name], before[name])


def assert_unchanged(value, original):
    if sparse.issparse(value):
        value, original = (np.c_[m.tocoo().data, m.tocoo().col] for m in (value, original))
    assert_array_equal(np.asarray(value), np.asarray(original))


@pytest.mark.parametrize("form", LAYOUTS)
def test_layouts(form):
    assert_same_results(["X", "Xt", "Z", "V", "B", "y", "rho", "folds", "prior"], LAYOUTS[form])


@pytest.mark.parametrize("form", TABLES)
def test_tables(form):
    assert_same_results(["X", "Xt", "Z", "B"], TABLES[form])


@pytest.mark.parametrize("form", VECTORS)
def test_vectors(form):
    assert_same_results(["y", "rho", "folds"], VECTORS[form])


@pytest.mark.parametrize("form", SCALARS)
def test_scalars(form):
    assert_same_results(["p", "kappa", "lambda_", "K", "al", "q"], SCALARS[form])


@pytest.mark.parametrize("form", LABELS)
def test_labels(form):
    assert_same_results(["y"], LABELS[form], skip=TAKES_POSITIONS)


@pytest.mark.parametrize("form", SPARSE)
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
def test_sparse(form):
    assert_same_results(["X", "Xt", "Z"], SPARSE[form])


def test_repeated_sparse_entries_add_without_wrapping():
    X, y = clean()["X"], clean()["y"]
    halves = repeated_entries(2 * X, "uint8")
    for form in halves, halves.tocoo():
        assert msvm.msvm_fit(form, y).loss == pytest.approx(msvm.msvm_fit(2 * X, y).loss, rel=1e-8)


def test_memory_maps(tmp_path):
    def mapped(array):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r")

    assert_same_results(["X", "Xt", "Z", "y"], mapped)


def test_a_list_of_labels_becomes_the_array_that_numpy_makes_of_it():
    """As Python objects, they would take many times as long to sort."""
    labels = LABELS["strings"](clean()["y"])
    assert msvm.msvm_fit(clean()["X"], labels).classes.dtype == np.array(labels).dtype


def test_boolean_tables_and_labels():
    X, y = clean()["X"] > 120, clean()["y"] > 1
    for predict in (
        lambda X, y: msvm.msvm_fit(X, y).predict(X),
        lambda X, y: crda.crda(X.T, y, X.T).yhat,
    ):
        assert predict(X, y).dtype == bool
        assert_array_equal(predict(X, y), predict(X * 1.0, y * 1))


@pytest.mark.parametrize("solver", ["auto", "im"])
@pytest.mark.parametrize("rows", [24, 3], ids=["tall", "wide"])
def test_a_large_offset(solver, rows):
    X, y = clean()["X"][:rows] / 64, [0, 1, 2] * (rows // 3)
    plain, shifted = (msvm.msvm_fit(X + offset, y, solver=solver) for offset in (0, 1e6))
    assert shifted.loss == pytest.approx(plain.loss, rel=1e-8)
    assert_array_equal(shifted.predict(X + 1e6), plain.predict(X))


def test_one_test_sample_and_none():
    X, y = frame(clean()["X"]), clean()["y"]
    fit, result = msvm.msvm_fit(X, y), crda.crda(X.T, y)
    assert fit.feature_names.tolist() == result.feature_names.tolist() == X.columns.tolist()
    assert msvm.msvm_fit(X.to_numpy(), y).feature_names is None
    for model, turn in (fit, lambda table: table), (result, np.transpose):
        for one in X.iloc[0], X.to_numpy()[0], X.iloc[0].tolist():
            assert model.predict(one).tolist() == [model.predict(turn(X))[0]]
        for none in turn(X[:0]), turn(X.to_numpy()[:0]), []:
            assert (model.predict(none).shape, model.decision_function(none).shape) == (
                (0,),
                (0, 3),
            )


@pytest.mark.parametrize("missing", [np.nan, pd.NA])
def test_a_feature_with_no_name(missing):
    X, y = frame(clean()["X"]).set_axis(["a", missing, "c", "d"], axis=1), clean()["y"]
    assert msvm.msvm_fit(X, y).predict(X).size == crda.crda(X.T, y, X.T).yhat.size == y.size


def test_no_global_random_state_is_used():
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    X, y = clean()["X"], clean()["y"]
    fits = [msvm.msvm_fit(sparse.csr_array(X), y).W for _ in range(2)]
    assert_array_equal(*fits)
    assert_array_equal(crda.crda(X.T, y).cverr, crda.crda(X.T, y).cverr)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002
