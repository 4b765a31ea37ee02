"""Time `gensvm` in its own Python 3.8. A job comes in and a result goes out as JSON."""

import json
import sys
from time import perf_counter

import numpy as np
from gensvm import GenSVM

TRIAL = 100  # iterations, whose time says how many fit within the limit
BUDGET = 1.0  # seconds, within which the fit is repeated

job = json.load(sys.stdin)
X, Xt, y = (np.array(job[name]) for name in ("X", "Xt", "y"))


def fit(model: GenSVM) -> float:
    start = perf_counter()
    model.fit(X, y)
    return perf_counter() - start


model = GenSVM(max_iter=TRIAL, random_state=0)
seconds = min(fit(model), fit(model))
model.set_params(max_iter=int(job["limit"] * model.n_iter_ / seconds))
runs = [fit(model)]
while sum(runs) < BUDGET:
    runs.append(fit(model))
result = {
    "seconds": min(runs),
    "cut_off": bool(model.n_iter_ >= model.max_iter),
    "predicted": model.predict(Xt).tolist(),
}
json.dump(result, sys.stdout)
