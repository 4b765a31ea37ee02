"""Run the named benchmarks, or all of them, and print Markdown tables."""

import argparse
import platform
import warnings
from importlib.metadata import version

from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import accuracy, crda, estimators, functions, genes, msvm, scaling

BENCHMARKS = {
    run.__name__: run
    for run in (
        *(msvm.linear_svc, msvm.gensvm, msvm.iteration, crda.search, functions.functions),
        *(scaling.size, scaling.cores, scaling.startup),
        *(estimators.overhead, estimators.grid_search, estimators.default_search),
        estimators.kernels,
        *(accuracy.accuracy, accuracy.default_penalty, genes.genes, genes.units),
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=", ".join(BENCHMARKS))
names = parser.parse_args().names or list(BENCHMARKS)
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"no benchmark {min(unknown)}; choose from {', '.join(BENCHMARKS)}")

packages = ", ".join(
    f"{name} {version(name)}" for name in ("numpy", "scipy", "numba", "scikit-learn")
)
blas = {
    f"{pool['internal_api']} {pool.get('architecture')}"
    for pool in threadpool_info()
    if pool["user_api"] == "blas"
}
print(f"Python {platform.python_version()}, {packages}, {', '.join(blas)}")
warnings.filterwarnings(
    "ignore", module="sklearn"
)  # the peers' own, on iteration caps and rare classes
warnings.filterwarnings("ignore", r".*max_iter=100\.")  # the fixed count of "im" iterations
with threadpool_limits(1):
    for name in names:
        BENCHMARKS[name]()
