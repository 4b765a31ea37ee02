"""The modules work copied alone, in other processes and threads, and within their limits."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import crda_numba
import msvm_numba
from tests.strategies import blobs

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits"),
]

ROOT = Path(__file__).parent.parent
# The cheapest call that compiles a kernel, and its answer
SMALL = {
    "msvm_numba": "assert m.huber_hinge(0, 1) == 0.25",
    "crda_numba": "assert m.hard_threshold([[1, 2], [3, 4]], 1).Ind[0] == 1",
}
FITS = {
    "msvm_numba": "assert m.msvm_fit([[0], [1], [4], [5]], list('aabb')).predict([6])[0] == 'b'",
    "crda_numba": "assert m.CRDA0([6], [[0, 1, 4, 5]], list('aabb')).yhat[0] == 'b'",
}


def start(code, folder=ROOT, **variables):
    """Start Python with compilation on, and with only `folder` to import from."""
    hidden = {"PYTHONPATH", "NUMBA_DISABLE_JIT"} | (
        {"NUMBA_CACHE_DIR"} if folder != ROOT else set()
    )
    env = {name: value for name, value in os.environ.items() if name not in hidden} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], cwd=folder, env=env, **pipes)


def finish(process):
    output, _ = process.communicate(timeout=120)
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize("name", FITS)
def test_alone_with_no_writable_cache_folder(name, tmp_path):
    # Files in the folders' places block even the superuser, whom permissions do not.
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    (blocked := tmp_path / "__pycache__").touch()
    others = {*FITS, "pandas", "sklearn"} - {name}
    code = f"import sys, {name} as m; {FITS[name]}; assert not {others} & set(sys.modules)"
    finish(start(code, tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)))
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize("name", SMALL)
def test_two_at_once_inside_a_package_and_then_beside_it(name, tmp_path):
    (package := tmp_path / "pkg").mkdir()
    shutil.copy(ROOT / f"{name}.py", package)
    for process in [start(f"import pkg.{name} as m; {SMALL[name]}", tmp_path) for _ in range(2)]:
        finish(process)
    assert list(package.rglob("*.nbi"))
    finish(start(f"import {name} as m; {SMALL[name]}", package))


def both_models(seed):
    X, y = blobs(40_000, 20, 3, 0.3, seed)
    return msvm_numba.msvm_fit(X, y, n_threads=2).loss, crda_numba.crda(
        X[:500].T, y[:500]
    ).cverr.sum()


def test_fits_in_several_threads_at_once():
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(both_models, range(4)))
    np.testing.assert_allclose(together, list(map(both_models, range(4))), rtol=1e-12)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_fit_in_a_child_after_one_in_its_parent(method):
    code = f"""
import multiprocessing, numpy
from tests.test_surroundings import both_models
here = both_models(0)
with multiprocessing.get_context({method!r}).Pool(1) as pool:
    print(numpy.allclose(pool.apply(both_models, [0]), here))
"""
    assert finish(start(code)).endswith("True\n")


def test_ctrl_c_ends_a_long_fit():
    code = """
import signal, msvm_numba
from tests.strategies import blobs
signal.signal(signal.SIGINT, signal.default_int_handler)
X, y = blobs(60_000, 20)
msvm_numba.msvm_fit(X, y, lambda_=1e-9, kappa=-0.99, epsilon=0, solver="im", verbose=True)
"""
    process = start(code, PYTHONUNBUFFERED="1")
    process.stdout.readline()
    time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=20)[0]


def test_ctrl_c_ends_a_large_kernel_fit():
    code = """
import signal
from msvm_crda_extras import MSVMClassifier
from tests.strategies import blobs
signal.signal(signal.SIGINT, signal.default_int_handler)
MSVMClassifier(kernel="rbf", verbose=True, cache_size=100).fit(*blobs(100_000, 5, 3, 0.1))
"""
    process = start(code, PYTHONUNBUFFERED="1")
    for _ in range(4):
        process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=20)[0]


def test_a_fit_in_a_thread_that_outlives_the_main_one():
    code = """
import threading, msvm_numba
from tests.strategies import blobs
def fit():
    threading.main_thread().join()
    print(msvm_numba.msvm_fit(*blobs(200_000, 10), n_threads=2).converged)
threading.Thread(target=fit).start()
"""
    assert finish(start(code)) == "True\n"


def test_results_pickle_into_a_new_process(tmp_path):
    X, y = blobs()
    fit, result = msvm_numba.msvm_fit(X, y), crda_numba.crda(X.T, y)
    (path := tmp_path / "models.pickle").write_bytes(pickle.dumps((X, fit, result)))
    code = f"""
import pathlib, pickle
X, fit, result = pickle.loads(pathlib.Path({str(path)!r}).read_bytes())
print(fit.predict(X).tolist(), result.predict(X.T).tolist())
"""
    assert finish(start(code)) == f"{fit.predict(X).tolist()} {result.predict(X.T).tolist()}\n"


def test_limits_under_a_cap_on_memory_and_time():
    """At a limit the job is done; past it the refusal comes before any large allocation."""
    code = """
import resource, numpy as np, pytest
from msvm_numba import SimplexGen, categorymat, getUpdate, msvm_fit
from crda_numba import crda
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (100, 100))
rng = np.random.default_rng(0)
ids, wide = np.arange(60_000), rng.normal(size=(4, 5_002))
wide[:, 0] = 1
for call, limit in [
    (lambda: msvm_fit(ids[:, None], ids), 1000),
    (lambda: crda(ids[None], ids), 1000),
    (lambda: SimplexGen(60_000), 1000),
    (lambda: categorymat(ids + 1, 60_000), 1000),
    (lambda: msvm_fit(wide[:, 1:], [0, 1, 0, 1], solver="im"), 5000),
    (lambda: getUpdate(wide, [1, 2, 1, 2], None, 1, 0, 1, None, None, np.zeros((5_002, 1))), 5000),
]:
    with pytest.raises(ValueError, match=str(limit)):
        call()
X, y = rng.normal(size=(2_000, 5)), np.arange(2_000) % 1_000
assert msvm_fit(X, y, lambda_=0.1).converged
assert crda(X.T, y).classes.size == 1_000
assert msvm_fit(wide[:, 2:], [0, 1, 0, 1], solver="im", epsilon=1e-3).converged
"""
    finish(start(code, OPENBLAS_NUM_THREADS="1"))
