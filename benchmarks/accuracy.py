"""Test accuracy beside other linear classifiers, each tuned by the same inner cross-validation."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as LDA
from sklearn.feature_selection import VarianceThreshold
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from benchmarks.datasets import TABLES, real
from benchmarks.measure import row, table
from msvm_crda_extras import CRDAClassifier, MSVMClassifier, MSVMClassifierCV

FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)
PENALTIES = np.geomspace(1e-6, 1, 7)
SETS = [*TABLES, "khan", "nci60"]


def score(model: object, name: str) -> float:
    pipeline = make_pipeline(VarianceThreshold(), StandardScaler(), model)
    return cross_val_score(pipeline, *real(name), cv=FOLDS).mean()


def accuracy() -> None:
    names = "GenSVM", "LinearSVC", "CRDA", "shrunken centroids", "shrinkage LDA"
    table("Accuracy by nested five-fold cross-validation", "data", *names)
    for name in SETS:
        n, m = real(name)[0].shape
        shrinkages = {"lda__shrinkage": [1e-3, 0.01, 0.1, 0.3, 0.6, 0.9, "auto"]}
        thresholds = {"shrink_threshold": [None, 0.25, 0.5, 1, 2, 3, 4]}
        # Shrinking to a multiple of I commutes with rotation, so wide data need only their span.
        lda = Pipeline([("span", PCA() if m > n else "passthrough"), ("lda", LDA("lsqr"))])
        models = [
            MSVMClassifierCV({"lmd": PENALTIES}, cv=FOLDS),
            GridSearchCV(LinearSVC(), {"C": 1 / (2 * PENALTIES * n)}, cv=FOLDS),
            CRDAClassifier(prior="estimated", cv=FOLDS),
            GridSearchCV(NearestCentroid(priors="empirical"), thresholds, cv=FOLDS),
            GridSearchCV(lda, shrinkages, cv=FOLDS),
        ]
        row(name, *(f"{score(model, name):.1%}" for model in models))


def default_penalty() -> None:
    table("Mean accuracy on those sets, by MSVMClassifier's lmd", *(f"{x:g}" for x in PENALTIES))
    means = (np.mean([score(MSVMClassifier(lmd=x), name) for name in SETS]) for x in PENALTIES)
    row(*(f"{mean:.1%}" for mean in means))
