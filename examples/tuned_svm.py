"""Tune GenSVM on the wine data that scikit-learn ships, give probabilities, and draw simplex.png.

Needs the extras [sklearn] and [plots].
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from msvm_crda_extras import MSVMClassifier, MSVMClassifierCV, plots

X, codes = load_wine(return_X_y=True)
y = [f"cultivar {code + 1}" for code in codes]
X, Xt, y, yt = train_test_split(X, y, stratify=y, random_state=0)

# The features are in different units, and the penalty treats them alike, so scale them first.
scaler, search = StandardScaler(), MSVMClassifierCV("small")
model = make_pipeline(scaler, search).fit(X, y)
print(f"Best of {len(search.cv_results_['params'])} candidates: {search.best_params_}")
print(f"Accuracy: {search.best_score_:.1%} cross-validated, {model.score(Xt, yt):.1%} on test data")

# Calibrating takes five more fits, so do it for the winner alone.
winner = MSVMClassifier(**search.best_params_, probability=True)
confidence = make_pipeline(StandardScaler(), winner).fit(X, y).predict_proba(Xt).max(axis=1)
print(f"The least certain test wine is number {confidence.argmin()}, at {confidence.min():.0%}")

figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
plots.simplex(search, scaler.transform(X), y, ax=ax)
figure.savefig("simplex.png", dpi=100)
