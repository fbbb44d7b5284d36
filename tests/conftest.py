import itertools
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from qedflow.core.output.folder import OutputFolder

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

DATA = Path(os.environ.get("QEDFLOW_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
MEMORY = "/dev/shm"
# What an opt-in test needs from the outer environment, kept before each test clears it.
OUTER_ENVIRONMENT = dict(os.environ)
PATH_WITHOUT_LEAN = os.pathsep.join(
    folder
    for folder in os.get_exec_path()
    if not shutil.which("lean", path=folder) or shutil.which("python3", path=folder)
)


def pytest_addoption(parser):
    parser.addoption("--optin", action="store_true", help="run the tests that need a real model server")


def pytest_configure():
    """Journals wait for the disk at each row, which is half of many tests' time. Memory spares them that."""
    with suppress(OSError):
        memory = os.statvfs(MEMORY)
        if memory.f_bavail * memory.f_frsize > 4 << 30 and not memory.f_flag & (os.ST_NOEXEC | os.ST_RDONLY):
            os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", MEMORY)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each worker starts on an equal run of the list. Long tests head each run, so that none comes last."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    if workers > 1:
        long = [item for item in items if item.get_closest_marker("long")]
        rest = (item for item in items if not item.get_closest_marker("long"))
        ordered = []
        for worker in range(workers):
            size = (len(items) - len(ordered)) // (workers - worker)
            own = long[worker::workers]
            ordered += [*own, *itertools.islice(rest, max(size - len(own), 0))]
        items[:] = [*ordered, *rest]


def pytest_runtest_setup(item):
    if item.get_closest_marker("optin") and not item.config.getoption("--optin"):
        pytest.skip("opt-in: needs a real model server (see docs/contributing.md)")
    # Only its own tests see Lean, or each run of the doctor would spend seconds on it.
    os.environ["PATH"] = OUTER_ENVIRONMENT["PATH"] if item.get_closest_marker("lean") else PATH_WITHOUT_LEAN
    if item.get_closest_marker("lean") and not shutil.which("lean"):
        if OUTER_ENVIRONMENT.get("QEDFLOW_TEST_NEEDS_LEAN"):
            pytest.fail("Lean is not on PATH, and this run may not skip its tests")
        pytest.skip("Lean is not on PATH (see docs/lean.md)")


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path, tmp_path_factory):
    """No test sees the developer's endpoint, configuration or proxy, or sends telemetry."""
    for name in list(os.environ):
        if name.startswith(("QEDFLOW_", "PREFECT_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    base = tmp_path_factory.getbasetemp()
    if request.node.get_closest_marker("lean") and "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent  # The workers compile the Lean judge once between them.
    monkeypatch.setenv("XDG_STATE_HOME", str(base / "state"))
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("QEDFLOW_RUN__OFFLINE", "true")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def outer_environment():
    return OUTER_ENVIRONMENT


@pytest.fixture(scope="session")
def migrated(tmp_path_factory):
    """``migrated(out)`` gives a folder an empty Prefect database. Making one is most of a server's start."""
    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "migrated"
    script = "import asyncio, prefect.server.database as it\n"
    script += "asyncio.run(it.provide_database_interface().create_db())"
    with FileLock(f"{home}.lock"):
        if not home.exists():
            unfinished = tmp_path_factory.mktemp("migrating")
            environment = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
            environment |= {"PREFECT_HOME": str(unfinished), "DO_NOT_TRACK": "1"}
            subprocess.run([sys.executable, "-c", script], env=environment, cwd=unfinished, check=True)
            unfinished.rename(home)
    return lambda out: shutil.copytree(home, OutputFolder(out).prefect)


@pytest.fixture
def public_data():
    if not DATA.is_dir():
        pytest.skip("the public data folder is absent; set QEDFLOW_TEST_DATA to a copy")
    return DATA
