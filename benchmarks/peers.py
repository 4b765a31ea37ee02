"""The peers that run outside this interpreter: in C, in Octave and in R."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.downloads import PEERS

HERE = Path(__file__).parent
GENSVM = PEERS / "gensvm" / "bin" / "python"
R_SOURCE = os.environ.get("CRDA_R_SOURCE", "")
MATLAB_SOURCE = os.environ.get("MSVMMAJ_SOURCE", "")
ONE_THREAD = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def has_gensvm() -> bool:
    if not GENSVM.exists():
        print("\nMissing: gensvm. Its wheel needs Python 3.8: make gensvm PYTHON38=python3.8")
    return GENSVM.exists()


def _can_run(program: str, source: str, advice: str) -> bool:
    found = bool(shutil.which(program)) and Path(source).is_file()
    if not found:
        print(f"\nMissing: {advice}")
    return found


def has_r() -> bool:
    advice = (
        "CRDA's R code. Install R, and set CRDA_R_SOURCE to the file crda.auxfuns.R of the "
        "authors' R package."
    )
    return _can_run("Rscript", R_SOURCE, advice)


def has_octave() -> bool:
    advice = (
        "GenSVM's MATLAB code. Install Octave, and set MSVMMAJ_SOURCE to the authors' file "
        "msvmmaj.m."
    )
    return _can_run("octave-cli", MATLAB_SOURCE, advice)


def gensvm(X: NDArray, Xt: NDArray, y: NDArray, limit: float) -> dict[str, Any]:
    """Return what gensvm_worker.py finds within about `limit` seconds."""
    request = json.dumps({"X": X.tolist(), "Xt": Xt.tolist(), "y": y.tolist(), "limit": limit})
    command: list[Any] = [GENSVM, "-W", "ignore", HERE / "gensvm_worker.py"]
    return json.loads(subprocess.check_output(command, input=request, text=True, env=ONE_THREAD))


def msvmmaj(X: NDArray, y: NDArray, limit: float) -> tuple[float, NDArray] | None:
    """Return the seconds and the V of the authors' msvmmaj, or None if it exceeds `limit`."""
    with TemporaryDirectory() as folder:
        np.savetxt(Path(folder) / "data", np.column_stack([X, y]))
        source = Path(MATLAB_SOURCE).resolve().parent
        command: list[Any] = ["octave-cli", "--norc", "--no-history", HERE / "original.m", source]
        try:
            subprocess.run(
                command,
                cwd=folder,
                env=ONE_THREAD,
                stdout=subprocess.DEVNULL,
                timeout=limit,
                check=True,
            )
        except subprocess.TimeoutExpired:
            return None
        seconds, V = (np.loadtxt(Path(folder) / name, ndmin=2) for name in ("seconds", "V"))
    return seconds.item(), V


def r_search(X: NDArray, y: NDArray, folds: NDArray, kgrid: NDArray) -> tuple[float, NDArray]:
    """Return the seconds and the error table of the search over R's CRDA0."""
    with TemporaryDirectory() as folder:
        for name, array in {"X": X.T, "y": y + 1, "folds": folds, "kgrid": kgrid}.items():
            array.astype(float).tofile(Path(folder) / name)
        command: list[Any] = ["Rscript", HERE / "search.R", R_SOURCE, folder]
        numbers = subprocess.check_output(command, text=True, env=ONE_THREAD).split()
    return float(numbers[0]), np.array(numbers[1:], float).reshape(4, -1).T


def glmnet(X: NDArray, y: NDArray, held: NDArray, alpha: float) -> list[dict[str, Any]]:
    """Return what glmnet.R finds for each row of `held`, a mask of the test samples."""
    with TemporaryDirectory() as folder:
        for name, array in {"X": X.T, "y": y, "held": held}.items():
            array.astype(float).tofile(Path(folder) / name)
        command: list[Any] = ["Rscript", HERE / "glmnet.R", folder, str(alpha)]
        subprocess.run(command, check=True, env=ONE_THREAD)
        return json.loads((Path(folder) / "results").read_text())
