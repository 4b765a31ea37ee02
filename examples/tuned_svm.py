"""Tune GenSVM on the wine data that scikit-learn ships, test it, and draw simplex.png.

Needs the extras [sklearn] and [plots].
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from msvm_crda_extras import MSVMClassifierCV, plots

X, codes = load_wine(return_X_y=True)
y = [f"cultivar {code + 1}" for code in codes]
X, Xt, y, yt = train_test_split(X, y, stratify=y, random_state=0)

# The features are in different units, and the penalty treats them alike, so scale them first.
scaler, search = StandardScaler(), MSVMClassifierCV("small")
model = make_pipeline(scaler, search).fit(X, y)
print(f"Best of {len(search.cv_results_['params'])} candidates: {search.best_params_}")
print(f"Accuracy: {search.best_score_:.1%} cross-validated, {model.score(Xt, yt):.1%} on test data")

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
plots.simplex(search, scaler.transform(X), y, ax=ax)
figure.savefig("simplex.png", dpi=100)
