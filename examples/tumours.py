"""Report a gene signature for Khan's tumours, and score a new cohort from its genes alone.

Writes signature.csv, model.csv and tumours.png. Needs pandas and the extras [sklearn,plots].
"""

import matplotlib.pyplot as plt
import pandas as pd
from khan import load_khan
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from msvm_crda_extras import CRDAClassifier, plots

# A row per patient and a column per gene, as pd.read_csv("study.csv", index_col=0) would give
X, y, Xt, yt = load_khan()
genes = [f"gene {number}" for number in range(1, X.shape[1] + 1)]
study, tumour = pd.DataFrame(X, columns=genes), pd.Series(y)

# An honest error. The outer folds repeat everything, including the choice of the genes.
outer = StratifiedKFold(5, shuffle=True, random_state=0)
chances = cross_val_predict(CRDAClassifier(), study, tumour, cv=outer, method="predict_proba")
model = CRDAClassifier().fit(study, tumour)
mistakes = (model.classes_[chances.argmax(axis=1)] != tumour).sum()
print(f"Nested cross-validation: {mistakes} of {len(study)} wrong")
print(f"Its log loss: {log_loss(tumour, chances):.2f}\n")

# The gene table. A difference is a class's mean less the overall mean, in standard deviations.
signature = pd.DataFrame(model.result_.summary()).set_index("feature")
signature.to_csv("signature.csv")
pd.DataFrame(model.result_.scoring_table()).to_csv("model.csv", index=False)  # the whole model
differences = signature.filter(like="difference").set_axis(model.classes_, axis=1)
print(f"The signature has {model.K_} of {len(genes)} genes. The first ten, and their differences:")
print(differences.join(signature[["marks", "share of folds"]]).head(10).round(1), "\n")

# Another lab measures only those genes.
cohort = pd.DataFrame(Xt, columns=genes)[sorted(signature.index)]
print(f"New cohort: {(model.predict(cohort) != yt).sum()} of {len(cohort)} wrong")

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
plots.cv_error(model, ax=left)
plots.top_features(model, count=15, ax=middle)
plots.reliability(model, cohort, yt, bins=3, ax=right)
figure.savefig("tumours.png", dpi=90)
