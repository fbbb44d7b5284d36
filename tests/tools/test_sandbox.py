"""The sandbox, on a program that may start others. Every target is one that the test makes."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from qedflow.tools.sandbox import landlock
from qedflow.tools.sandbox.profile import SYSTEM, Profile
from qedflow.tools.sandbox.running import SandboxError, run, why_unavailable

pytestmark = pytest.mark.skipif(not landlock.abi_version(), reason="this kernel has no Landlock")

PYTHON = [os.path.realpath(sys.executable), "-I", "-S", "-c"]
READ = (*SYSTEM, PYTHON[0], Path(sys.base_prefix, "lib"))
DETACH = "(setsid sh -c 'trap \"\" TERM HUP; echo $$ > pid; exec sleep 600' &); until [ -s pid ]; do :; done"
ATTEMPTS = """
import fcntl, json, mmap, os, resource, socket, subprocess, sys
allowed = []
for name, attempt in json.loads(sys.argv[1]).items():
    try:
        exec(attempt)
        allowed.append(name)
    except OSError:
        pass
print(json.dumps(allowed))
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "own").mkdir()
    return tmp_path / "own"


@pytest.fixture(params=["newest", "oldest"])
def any_landlock(request, monkeypatch):
    """The first version knows nothing of signals, truncation or the network."""
    if request.param == "oldest":
        monkeypatch.setattr(landlock, "abi_version", lambda: 1)


async def sandboxed(command, folder, stdin=b"", **profile):
    command = ["sh", "-c", command] if isinstance(command, str) else command
    return await run(Profile(name="It", read=READ, **profile), command, folder, stdin=stdin)


async def allowed(attempts, folder, **profile):
    """Those that succeed in the sandbox. All must succeed outside it."""
    command = [*PYTHON, ATTEMPTS, json.dumps(attempts)]
    done = await sandboxed(command, folder, **profile)
    assert done.exit_code == 0, done
    (outside := folder.with_name("unconfined")).mkdir()
    assert json.loads(subprocess.check_output(command, cwd=outside)) == list(attempts)
    return json.loads(done.output)


async def until(condition):
    async with asyncio.timeout(60):
        while not (found := condition()):
            await asyncio.sleep(0.01)
    return found


async def detached(folder):
    pid = folder / "pid"
    return psutil.Process(int(await until(lambda: pid.exists() and pid.read_text())))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_is_available_where_there_is_landlock():
    assert why_unavailable() is None


async def test_a_program_gets_its_input_and_variables_and_none_of_ours(folder, monkeypatch):
    monkeypatch.setenv("QEDFLOW_API_KEY", "secret")
    script = "cat; echo $GIVEN$QEDFLOW_API_KEY; echo a >&2; echo b > /dev/stderr; echo c >&0 2>&-; exit 3"
    done = await sandboxed(script, folder, b"\xff\n", variables={"GIVEN": "é"})
    assert (done.output, done.exit_code, done.limit_met) == (b"\xff\n\xc3\xa9\n", 3, None)
    assert done.errors.startswith(b"a\nb\n")


@pytest.mark.parametrize("program", ["no-such-program", "/no/such/program", "./written"])
async def test_a_program_that_cannot_start_is_an_error_that_names_it(folder, program):
    (folder / "written").write_text("#!/bin/sh\n")
    (folder / "written").chmod(0o755)
    with pytest.raises(SandboxError, match=Path(program).name):
        await sandboxed([program], folder)


async def test_without_landlock_only_a_profile_with_a_fallback_runs(folder, monkeypatch):
    monkeypatch.setattr(landlock, "abi_version", lambda: 0)
    with pytest.raises(SandboxError, match="needs Landlock"):
        await sandboxed("echo > ran", folder)
    assert not (folder / "ran").exists()
    assert (await sandboxed("echo ran", folder, threads=1, fallback=True)).output == b"ran\n"


@pytest.mark.usefixtures("any_landlock")
async def test_only_its_own_files_can_be_read_or_changed(folder, tmp_path):
    for path in (tmp_path / "secret", tmp_path / "own-sibling", tmp_path / "shown"):
        path.write_text("text")
    attempts = {
        "read": "open('../secret')",
        "list": "os.listdir('..')",
        "create": "open('../new', 'w')",
        "link": "os.link('../secret', 'hard')",
        "truncate": "os.truncate('../shown', 0)",
        "open to truncate": "os.open('../shown', os.O_TRUNC)",
        "mode": "os.chmod('../own-sibling', 0o600)",
        "mode by link": "os.symlink('../secret', 'soft'); os.chmod('soft', 0o600)",
        "mode by descriptor": "os.chmod(os.open('../shown', 0), 0o600)",
        "times": "os.utime('../secret', (0, 0))",
        "times by descriptor": "os.utime(os.open('../shown', 0))",
        "owner": "os.chown('../secret', os.getuid(), -1)",
        "own read": "open('../shown')",
        "own mode": "open('a', 'w'); os.chmod('a', 0o4751)",
        "own times": "os.utime(os.open('a', 0), (5, 7)); os.utime('soft', follow_symlinks=False)",
    }
    profile = Profile(name="It", read=(*READ, tmp_path / "shown"))
    before = (tmp_path / "secret").stat()
    command = [*PYTHON, ATTEMPTS, json.dumps(attempts)]
    assert json.loads((await run(profile, command, folder)).output) == ["own read", "own mode", "own times"]
    assert ((folder / "a").stat().st_mode & 0o7777, (folder / "a").stat().st_mtime) == (0o751, 7)
    assert (tmp_path / "secret").stat().st_ctime_ns == before.st_ctime_ns
    (outside := tmp_path / "unconfined").mkdir()
    assert json.loads(subprocess.check_output(command, cwd=outside)) == list(attempts)


@pytest.mark.usefixtures("any_landlock")
async def test_only_its_own_processes_can_be_read_or_signalled(folder):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as other:
        child = "child = subprocess.Popen(['sleep', '600'], start_new_session=True)"
        attempts = {
            "variables": f"open('/proc/{other.pid}/environ')",
            "command": f"open('/proc/{other.pid}/cmdline')",
            "signal": f"os.kill({other.pid}, {signal.SIGCONT})",
            "group": f"os.killpg({other.pid}, {signal.SIGCONT})",
            "keeper": f"os.kill(os.getppid(), {signal.SIGCONT})",
            "descriptor": f"os.pidfd_open({other.pid})",
            "owner": f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {other.pid})",
            "limits": f"resource.prlimit({other.pid}, resource.RLIMIT_CORE, (0, 0))",
            "priority": f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
            "shared memory": "mmap.mmap(-1, 4096)",
            "memory file": "os.memfd_create('')",
            "child": f"{child}; child.terminate(); assert child.wait() == -15",
            "child's group": f"{child}; os.killpg(child.pid, 9); child.wait()",
            "pause": f"{child}; os.kill(child.pid, 19); os.waitpid(child.pid, os.WUNTRACED); child.kill()",
        }
        assert await allowed(attempts, folder) == ["child", "child's group", "pause"]


@pytest.mark.usefixtures("any_landlock")
@pytest.mark.parametrize("reach", ["nothing", "one address", "network"])
async def test_it_reaches_only_what_its_profile_names(folder, reach, monkeypatch):
    monkeypatch.chdir(folder.parent)  # A socket's path must be short.
    with ExitStack() as listeners:

        def listen(address, family=socket.AF_INET, kind=socket.SOCK_STREAM):
            listener = listeners.enter_context(socket.socket(family, kind))
            listener.bind(address)
            if kind == socket.SOCK_STREAM:
                listener.listen()
            return listener.getsockname()

        bridge = listen(("127.0.0.1", 0))
        datagrams = listen(f"\0{uuid.uuid4()}", socket.AF_UNIX, socket.SOCK_DGRAM)
        internet = {
            "bridge": f"socket.create_connection({bridge}).send(b'x')",
            "bridge, not blocking": f"s = socket.create_connection({bridge}, 9); "
            "assert not os.get_blocking(s.fileno())",
            "its port elsewhere": f"socket.create_connection({listen(('127.0.0.2', bridge[1]))})",
            "another port": f"socket.create_connection({listen(('127.0.0.1', 0))})",
            "udp": f"socket.socket(type=2).sendto(b'x', {listen(('127.0.0.1', 0), kind=socket.SOCK_DGRAM)})",
            "serving": "s = socket.socket(); s.bind(('127.0.0.1', 0)); s.listen()",
        }
        local = {
            "named": f"socket.socket(1).connect({'../' + listen('s', 1)!r})",
            "abstract": f"socket.socket(1).connect({listen(chr(0) + str(uuid.uuid4()), 1)!r})",
            "pair": f"socket.socketpair(type=2)[0].sendto(b'x', {datagrams!r})",
        }
        profile, expected = {
            "nothing": ({}, []),
            "one address": ({"connect": bridge}, ["bridge", "bridge, not blocking"]),
            "network": ({"network": True}, list(internet)),
        }[reach]
        assert await allowed(internet | local, folder, **profile) == expected


HOLD = "import time; x = b'x' * (40 << 20); time.sleep(600)"
REMOVED = "exec 3> a 4> b; rm a b; head -c 700K /dev/zero >&3; head -c 700K /dev/zero >&4; sleep 600"
THREADS = (
    "import _thread, time\nfor _ in range(9): _thread.start_new_thread(time.sleep, (600,))\ntime.sleep(600)"
)
UNREAPED = (
    "import os, time\n"
    "for _ in 'x' * 9: os.waitid(os.P_PID, os.fork() or os._exit(0), os.WEXITED | os.WNOWAIT)\n"
    "time.sleep(600)"
)


@pytest.mark.parametrize(
    ("command", "limit", "kind"),
    [
        ("sleep 600", {"seconds": 0.05}, "clock"),
        ("(setsid yes &); sleep 600", {"output_bytes": 1000}, "output"),
        ("echo 123456; echo 123456 >&2", {"output_bytes": 10}, "output"),
        ("for n in 1 2 3 4 5 6; do (setsid sleep 600 &); done; sleep 600", {"processes": 5}, "processes"),
        ([*PYTHON, UNREAPED], {"processes": 5}, "processes"),
        ([*PYTHON, THREADS], {"threads": 5}, "processes"),
        (
            ["sh", "-c", 'for n in 1 2 3; do (setsid "$@" &); done; sleep 600', "-", *PYTHON, HOLD],
            {"memory_mb": 100},
            "memory",
        ),
        ("mkdir -p a/b; truncate -s 700K a/b/c d", {"disk_mb": 1}, "disk"),
        ("touch 1 2 3 4", {"files": 3}, "disk"),
        (REMOVED, {"disk_mb": 1}, "disk"),
    ],
    ids=[
        "time",
        "endless",
        "both streams",
        "detached",
        "unreaped",
        "threads",
        "memory",
        "disk",
        "files",
        "removed",
    ],
)
async def test_a_limit_holds_for_the_whole_tree(folder, command, limit, kind):
    done = await sandboxed(command, folder, **limit)
    assert done.limit_met.kind == kind
    assert done.limit_met.words.startswith("It was stopped at the ") and kind in done.limit_met.words
    assert len(done.output + done.errors) <= limit.get("output_bytes", 1000)


@pytest.mark.slow
async def test_time_without_the_processor_counts_only_against_the_latest_end(folder, monkeypatch):
    monkeypatch.setattr("qedflow.tools.sandbox.profile.PATIENCE", 1000)
    assert (await sandboxed("sleep 0.4; echo done", folder, seconds=0.2)).output == b"done\n"
    assert (await sandboxed("sleep 600", folder, seconds=0.1, latest=0.1)).limit_met.kind == "time"


@pytest.mark.parametrize("command", ["(while :; do :; done &); sleep 600", "while :; do /bin/true; done"])
async def test_processor_time_counts_for_the_whole_tree(folder, monkeypatch, command):
    monkeypatch.setattr("qedflow.tools.sandbox.profile.PATIENCE", 1000)
    assert (await sandboxed(command, folder, seconds=0.1)).limit_met.kind == "time"


@pytest.mark.slow
async def test_reserved_addresses_shared_pages_and_ended_processes_are_free(folder):
    code = """import mmap, os, time
reserved, held = mmap.mmap(-1, 2**36, mmap.MAP_PRIVATE, 0), b'x' * (40 << 20)
for _ in range(3):
    os.fork() or (time.sleep(0.2), os._exit(0))
for _ in range(3):
    os.wait()
os.system('for n in $(seq 30); do true | true; done')
"""
    done = await sandboxed([*PYTHON, code], folder, memory_mb=100, processes=5)
    assert (done.exit_code, done.limit_met) == (0, None)


async def test_a_folder_over_its_limit_can_be_cleared_but_not_added_to(folder):
    (folder / "a").write_bytes(bytes(2**21))
    assert (await sandboxed("echo > b", folder, disk_mb=1)).limit_met.kind == "disk"
    assert (await sandboxed("sleep 0.1; rm a", folder, disk_mb=1)).limit_met is None


@pytest.mark.slow
async def test_what_it_leaves_can_be_listed_and_removed(folder):
    code = "import os\nos.mkdir('locked', 0)\nfor _ in range(1200): os.mkdir('a'); os.chdir('a')"
    await sandboxed([*PYTHON, code], folder)
    depths = [path.count("/") for path, _, _ in os.walk(folder)]
    assert max(depths) <= 100
    assert (folder / "locked").stat().st_mode & 0o700 == 0o700


@pytest.mark.parametrize("ending", ["exit", "cancel", "keeper killed"])
async def test_a_detached_process_does_not_outlive_the_call(folder, ending):
    task = asyncio.create_task(sandboxed(f"{DETACH}; until [ -e go ]; do sleep 0.01; done", folder))
    process = await detached(folder)
    if ending == "exit":
        (folder / "go").touch()
        assert (await task).exit_code == 0
    elif ending == "cancel":
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    else:
        next(it for it in process.parents() if it.ppid() == os.getpid()).kill()
        with pytest.raises(SandboxError, match="keeper ended"):
            await task
        await until(lambda: has_ended(process))
    assert has_ended(process)


@pytest.mark.slow
async def test_a_detached_process_does_not_outlive_a_killed_caller(folder):
    driver = (
        "import asyncio, sys; from qedflow.tools.sandbox.running import *;"
        "asyncio.run(run(Profile(name='It', read=SYSTEM, seconds=600), ['sh', '-c', sys.argv[1]], '.'))"
    )
    with subprocess.Popen([sys.executable, "-c", driver, f"{DETACH}; sleep 600"], cwd=folder) as caller:
        try:
            process = await detached(folder)
        finally:
            caller.kill()
    await until(lambda: has_ended(process))
