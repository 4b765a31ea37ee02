"""Classify Khan's tumours with CRDA, list the genes that decide, and draw tumours.png.

Needs the extra [plots].
"""

import matplotlib.pyplot as plt
from khan import load_khan

from crda_numba import crda
from msvm_crda_extras import plots

X, y, Xt, yt = load_khan()
genes = [f"gene {number}" for number in range(1, X.shape[1] + 1)]

# All values are log expression ratios, so the genes need no standardising.
result = crda(X.T, y)
print(f"Cross-validation keeps {result.K} of {len(genes)} genes, ranked by q = {result.q}.")
# The cross-validated error chose the model, so only the test samples judge it fairly.
print(f"Test errors: {(result.predict(Xt.T) != yt).sum()} of {yt.size}\n")

for gene in result.features[:10]:
    print(f"{genes[gene]:>9}  speaks most for {result.classes[result.B[gene].argmax()]}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
plots.cv_error(result, ax=left)
plots.top_features(result, genes, count=15, ax=right)
figure.savefig("tumours.png", dpi=100)
