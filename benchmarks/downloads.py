"""Public data files, fetched once into a cache folder or read from downloaded packages."""

import io
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import pooch

PEERS = Path(__file__).parent / ".peers"
CACHE = PEERS / "data"


def from_github(repository: str, commit: str, path: str, sha256: str) -> Path:
    """Return a local copy of a repository's file. It is cached under its hash."""
    url = f"https://raw.githubusercontent.com/{repository}/{commit}/{path}"
    return Path(pooch.retrieve(url, sha256, fname=sha256, path=CACHE))


def folder_from_github(repository: str, commit: str, folder: str) -> dict[str, bytes]:
    """Return the files under a repository's folder, by their paths within it.

    GitHub's archives have no stable hash, so the commit alone pins the contents.
    """
    url = f"https://github.com/{repository}/archive/{commit}.tar.gz"
    files = {}
    with (
        TemporaryDirectory() as scratch,
        tarfile.open(pooch.retrieve(url, None, path=scratch)) as archive,
    ):
        for member in archive:
            _, inside, path = member.name.partition(f"/{folder}/")
            if inside and member.isfile():
                files[path] = _read(archive, member)
    if not files:
        raise FileNotFoundError(f"{url} has no folder {folder}")
    return files


def from_package(package: str, member: str) -> io.BytesIO:
    """Return a file of a wheel or source archive that wheels.txt lists."""
    path = next(PEERS.glob(f"{package}-*"), None)
    if path is None:
        raise FileNotFoundError(f"{package} is not in {PEERS}; `make bench` downloads it")
    if path.suffix == ".whl":
        with zipfile.ZipFile(path) as wheel:
            return io.BytesIO(wheel.read(member))
    with tarfile.open(path) as archive:
        return io.BytesIO(_read(archive, f"{path.name.removesuffix('.tar.gz')}/{member}"))


def cached(name: str, make: Callable[[], bytes]) -> Path:
    """Return a file of the cache, whose contents are made on first use."""
    path = CACHE / name
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_bytes(make())
        unfinished.replace(path)
    return path


def _read(archive: tarfile.TarFile, member: str | tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member)
    assert file is not None
    return file.read()
