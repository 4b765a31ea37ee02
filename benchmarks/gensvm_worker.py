"""Time `gensvm` in its own Python 3.8. A job comes in and a result goes out as JSON."""

import json
import sys
from time import perf_counter

import numpy as np
from gensvm import GenSVM

job = json.load(sys.stdin)
X, y = np.array(job["X"]), np.array(job["y"])


def fit(iterations: int) -> dict:
    model = GenSVM(max_iter=iterations, random_state=0, **job["options"])
    start = perf_counter()
    model.fit(X, y)
    seconds = perf_counter() - start
    return {"seconds": seconds, "n_iter": int(model.n_iter_), "V": model.combined_coef_.tolist()}


result = min((fit(job["iterations"]) for _ in range(3)), key=lambda run: run["seconds"])
if result["n_iter"] >= job["iterations"]:
    allowed = int(job["cap"] * result["n_iter"] / result["seconds"])
    result = fit(allowed)
    result["capped"] = result["n_iter"] >= allowed
json.dump(result, sys.stdout)
