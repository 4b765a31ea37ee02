"""Public data files, fetched once by address and hash into a cache folder."""

from pathlib import Path

import pooch

PEERS = Path(__file__).parent / ".peers"
CACHE = PEERS / "data"


def from_github(repository: str, commit: str, path: str, sha256: str) -> Path:
    """Return a local copy of a repository's file. It is cached under its hash."""
    url = f"https://raw.githubusercontent.com/{repository}/{commit}/{path}"
    return Path(pooch.retrieve(url, sha256, fname=sha256, path=CACHE))
