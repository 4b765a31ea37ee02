"""Run the named benchmarks, or all of them, and print Markdown tables."""

import argparse
import platform
import warnings
from importlib.metadata import version

from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import (
    authors,
    cells,
    crda,
    genes,
    kernels,
    linear,
    mechanisms,
    probabilities,
    searches,
    startup,
)

BENCHMARKS = {
    run.__name__: run
    for run in (
        *(linear.linear, probabilities.probabilities, kernels.kernels, kernels.large_kernel),
        *(searches.searches, authors.gensvm, authors.original),
        *(startup.startup, mechanisms.mechanisms, crda.search, genes.genes),
        *(cells.cells, cells.atlas),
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
warnings.filterwarnings("ignore", module="sklearn")  # on iteration caps and rare classes
with threadpool_limits(1):
    for name in names:
        BENCHMARKS[name]()
