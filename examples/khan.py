"""Load Khan's tumour data; see data/README.md for its source."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# The data's labels 1 to 4: Burkitt lymphoma, Ewing sarcoma, neuroblastoma, rhabdomyosarcoma
TUMOURS = np.array(["BL", "EWS", "NB", "RMS"])


def load_khan() -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return X, y for the 63 training samples and for the 20 test samples, samples x genes."""
    with np.load(Path(__file__).parent / "data" / "khan.npz") as stored:
        X, y = stored["levels"][stored["codes"]], TUMOURS[stored["labels"] - 1]
    return X[:63], y[:63], X[63:], y[63:]
