"""Go from an AnnData to a marker panel for each cell type, a figure and a portable model.

    python examples/markers.py                        simulated cells
    python examples/markers.py cells.h5ad cell_type   your own, whose .X is normalised and logged

Writes panels.csv, model.csv and markers.png. Needs anndata and the extras [sklearn,plots].
"""

import sys

import anndata
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.model_selection import train_test_split

from msvm_crda_extras import CRDAClassifier, plots

GENES_PER_TYPE = 5


def simulated(column: str) -> anndata.AnnData:
    """Return 2,000 cells of four types. Each type makes four times as much of some genes."""
    rng = np.random.default_rng(0)
    types = rng.choice(4, 2_000, p=[0.5, 0.3, 0.17, 0.03])
    rates = rng.lognormal(-2, 1, 3_000) * np.where(rng.random((4, 3_000)) < 0.01, 4, 1)
    counts = rng.poisson(rates[types])
    cells = anndata.AnnData(sparse.csr_matrix(np.log1p(1e4 * counts / counts.sum(axis=1)[:, None])))
    cells.var_names = [f"gene {number}" for number in range(cells.n_vars)]
    cells.obs[column] = np.array(["A", "B", "C", "D"])[types]
    return cells


def main(path: str | None = None, column: str = "cell_type") -> None:
    cells = anndata.read_h5ad(path) if path else simulated(column)
    types = cells.obs[column]
    known, new = train_test_split(np.arange(cells.n_obs), stratify=types, random_state=0)

    model = CRDAClassifier(K=GENES_PER_TYPE * types.nunique()).fit(cells[known], types.iloc[known])
    print(f"Accuracy on {new.size} new cells: {model.score(cells[new], types.iloc[new]):.0%}")

    # A marker may be high or low in its type. The columns of differences tell which.
    panels = pd.DataFrame(model.result_.summary())
    for label, panel in panels.groupby("marks"):
        signs = np.where(panel[f"difference {label}"] > 0, "+", "-")
        print(f"{label}: {', '.join(panel['feature'] + signs)}")
    panels.to_csv("panels.csv", index=False)

    # This file is the whole model: docs/crda.md scores a cohort from it in R.
    pd.DataFrame(model.result_.scoring_table()).to_csv("model.csv", index=False)

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 5), layout="constrained")
    plots.top_features(model, count=model.K_, ax=left)
    plots.reliability(model, cells[new], types.iloc[new], ax=right)
    figure.savefig("markers.png", dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
