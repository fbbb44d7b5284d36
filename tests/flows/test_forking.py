import os
import subprocess
import sys

import psutil
import pytest
from running import wait_for

from qedflow.flows.backends.children import Children
from qedflow.flows.backends.forking import ForkServer

pytestmark = pytest.mark.slow

ECHO = """
import os
from pathlib import Path

IMPORTED_IN = os.getpid()


def main(channel, path):
    Path(path + ".new").write_text(f"{IMPORTED_IN} {os.getpid()}")
    os.rename(path + ".new", path)
    Path(path + ".heard").write_text(channel.makefile().readline())
"""


@pytest.fixture
def fork(tmp_path):
    """Gives a process, its server's id and its own."""
    (tmp_path / "echo.py").write_text(ECHO)
    forked = []

    def fork(name):
        forked.append(server.fork(str(tmp_path / name)))
        wait_for((tmp_path / name).exists, name)
        return forked[-1], *map(int, (tmp_path / name).read_text().split())

    with Children() as children:
        server = ForkServer(children, "echo", os.environ | {"PYTHONPATH": str(tmp_path)}, tmp_path / "log")
        yield fork
        for end in (server, *forked):
            end.close()


def test_processes_share_one_import_and_say_whether_they_came_to_their_end(fork, tmp_path):
    (first, imported, _), (second, again, pid) = fork("a b\nc"), fork("second")
    assert imported == again != pid and first.is_alive() and second.is_alive()
    first.tell("hello")
    psutil.Process(pid).kill()
    wait_for(lambda: not first.is_alive() and not second.is_alive(), "both to end")
    assert first.returned and not second.returned
    assert (tmp_path / "a b\nc.heard").read_text() == "hello\n"
    wait_for(lambda: not psutil.Process(imported).children(), "both to be reaped")


def test_a_process_outlives_its_server_which_is_started_again(fork):
    first, imported, _ = fork("first")
    psutil.Process(imported).kill()
    wait_for(lambda: psutil.Process(imported).status() == psutil.STATUS_ZOMBIE, "the server to die")
    assert fork("second")[1] != imported and first.is_alive()


def test_a_process_seems_dead_if_its_server_dies_before_forking_it(tmp_path):
    with Children() as children:
        server = ForkServer(children, "no_such_module", os.environ, tmp_path / "log")
        forked = server.fork()
        wait_for(lambda: not forked.is_alive(), "it to seem dead")
        server.close()
    assert not forked.returned and "no_such_module" in (tmp_path / "log").read_text()


def test_what_problems_are_forked_from_starts_no_thread():
    script = "import psutil, qedflow.flows.prefect.problem_process; print(psutil.Process().num_threads())"
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"1"]
