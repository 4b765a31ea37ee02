"""Whatever is wrong with Numba's disk cache, a call gives its result.

The two modules share the code in question, so one stands for both.
"""

import shutil
import sys

import numba
import pytest

import msvm_numba
from tests.test_surroundings import ROOT, SMALL, finish, start

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits"),
]


@pytest.fixture
def name(tmp_path):
    """The name of a module that lies alone in `tmp_path`, with no cache."""
    shutil.copy(ROOT / "msvm_numba.py", tmp_path)
    return "msvm_numba"


def run(code, folder):
    """Run code, and return Numba's log of its cache."""
    return finish(start(code, folder, NUMBA_DEBUG_CACHE="1"))


def call(name):
    return f"import {name} as m; {SMALL[name]}"


def assert_heals(name, folder):
    """The next process gets its result, and the one after has nothing to compile."""
    run(call(name), folder)
    log = run(call(name), folder)
    assert "data loaded" in log
    assert "data saved" not in log


LOADERS = {
    "spec": """
from importlib.util import module_from_spec, spec_from_file_location
spec = spec_from_file_location("{name}", "{name}.py")
m = module_from_spec(spec)
spec.loader.exec_module(m)
""",
    "runpy": """
import runpy, types
m = types.SimpleNamespace(**runpy.run_path("{name}.py", run_name="{name}"))
""",
}


@pytest.mark.parametrize("loader", LOADERS)
def test_loaded_by_path_and_then_imported(name, loader, tmp_path):
    run(LOADERS[loader].format(name=name) + SMALL[name], tmp_path)
    assert_heals(name, tmp_path)


@pytest.mark.parametrize(("suffix", "length"), [("nbi", 0), ("nbc", 100)], ids=["index", "data"])
def test_files_cut_short(name, suffix, length, tmp_path):
    run(call(name), tmp_path)
    files = list(tmp_path.rglob(f"*.{suffix}"))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:length])
    assert_heals(name, tmp_path)


@pytest.mark.parametrize("room", [0, 4000], ids=["none", "for the index only"])
def test_a_folder_with_no_room(name, room, tmp_path):
    cap = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    assert "data saved" not in run(f"{cap}; {call(name)}", tmp_path)


def test_data_files_that_hold_each_others_types(name, tmp_path):
    """Two processes that compile one kernel for different types can leave this behind."""
    with (tmp_path / f"{name}.py").open("a") as module:
        module.write("\n@_compiled\ndef first(x):\n    return x[0]\n")
    code = f"import {name} as m; assert (m.first(m.np.ones(2)), m.first((7, 8))) == (1, 7)"
    run(code, tmp_path)
    one, other = tmp_path.rglob("*.first-*.nbc")
    contents = one.read_bytes(), other.read_bytes()
    other.write_bytes(contents[0])
    one.write_bytes(contents[1])
    assert "data saved" in run(code, tmp_path)
    assert "data saved" not in run(code, tmp_path)


def test_a_numba_that_has_moved_its_cache(monkeypatch):
    monkeypatch.delattr(numba.core.dispatcher.Dispatcher, "enable_caching")
    assert msvm_numba._compiled(lambda x: x + 1)(1) == 2
