"""Twelve public microarray studies, as published, from the R packages that distribute them."""

import warnings

import numpy as np
import rdata

from benchmarks.datasets import Data
from benchmarks.downloads import from_github

LEAST_CLASS = 5  # a smaller class cannot be in every outer fold

MICROARRAY = "ramhiser/datamicroarray", "a95f6f68ed3debf48ee54f198435fa12aa655b16"
SDA = "cran/sda", "e63199d889983ff06c3474cf1c09189a2f7d80d7"
SPLS = "cran/spls", "e3a2ab62ead4c84f78baf81bd3ecda4e70316961"
RDA = "cran/rda", "4745f9fb3b150c18a94a5f5929c4e190cabe6139"
FILES = {
    "alon.RData": (MICROARRAY, "76ea2ffa6226e29237bbe3f41a68ec42ca9ec3bbdbf3f19613cd254fd5fcc1c7"),
    "brain.rda": (RDA, "08b9b6fffdddd3dac0c9a37512584b31b8659fbbcc10161f0b93d6d1ac0de32a"),
    "golub.RData": (MICROARRAY, "594f5507597fb2352d210c803a88a218fbf6d1f2705372029e5738815216747b"),
    "gordon.RData": (
        MICROARRAY,
        "09173f9c7b7d30bbbeca08b945755a03ad7601f4560bb185d47e3e441fc096f3",
    ),
    "gravier.RData": (
        MICROARRAY,
        "6e84756200a8cc3032d18c7d60a60cf79b4236d5e19ac51413d15faf434d68ee",
    ),
    "khan2001.rda": (SDA, "58375ac1d95f1cd7c1138f22bf5bb03c8c8e1ecd849cebdf28e816266974acc5"),
    "lymphoma.RData": (SPLS, "932cc4efeb7fff81b96233eb2e8fd55dc00aa0ccf25c672a4b957dded3c889a8"),
    "prostate.RData": (SPLS, "834b9a449dd122adce672e95185510bd2810b3d878b82dcf2a2b3a5d8cd38a2d"),
    "shipp.RData": (MICROARRAY, "2f7b5fcb6dd874a67f7b463a5fc17d7e6b2ba69bd30277f8ec953b6b0b681e65"),
    "singh2002.rda": (SDA, "b9d09321644e79973bb0e0fbac519c55f5eca1356d1fa2c68d9e2116a48912e2"),
    "sorlie.RData": (
        MICROARRAY,
        "bdba4227e67866862c6055528e9520fd7d082e07abf1f97215f3227d80c93ef4",
    ),
    "su.RData": (MICROARRAY, "b265bcdc8019e6216d3f9e700650b8fccc4a71c50b8e0bbf9aae55d9bc7cdcb7"),
}
GENE_SETS = {file.partition(".")[0]: file for file in FILES}


def gene_set(name: str) -> Data:
    """Load a study as samples x genes, with labels 0..G-1."""
    source, sha256 = FILES[GENE_SETS[name]]
    path = from_github(*source, f"data/{GENE_SETS[name]}", sha256)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the files name no text encoding
        stored = rdata.read_rda(path)
    study = {"x": stored["brain.x"], "y": stored["brain.y"]} if name == "brain" else stored[name]
    X, y = np.asarray(study["x"], float), np.asarray(study["y"]).astype(str)
    classes, counts = np.unique(y, return_counts=True)
    kept = np.isin(y, classes[counts >= LEAST_CLASS]) & (y != "non-SRBCT")
    return X[kept], np.unique(y[kept], return_inverse=True)[1]
