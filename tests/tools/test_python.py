"""Every guard is tried on something the test made, and the same code is shown to succeed unconfined."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import sysconfig
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest

from qedflow.core.config.settings import ToolSettings
from qedflow.tools.python.sandbox import PythonSandbox, why_unavailable
from qedflow.tools.sandbox import landlock, seccomp

SECRET = "canary-5f1c"
LIBC = """
import ctypes, os, struct
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
"""
SLEEP = "open('started', 'w').close(); import time; time.sleep(300)"
slow = pytest.mark.slow

# Only the kernel excuses these tests. Where it has Landlock, a sandbox that will not start is a failure.
pytestmark = pytest.mark.skipif(not landlock.abi_version(), reason="this kernel has no Landlock")


@pytest.fixture(autouse=True)
def scratches(tmp_path, monkeypatch):
    folder = tmp_path / "scratches"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def unprobed():
    why_unavailable.cache_clear()
    yield
    why_unavailable.cache_clear()


@pytest.fixture
def canary(tmp_path):
    path = tmp_path / "qedflow.toml"
    path.write_text(SECRET)
    return path


@pytest.fixture
def bystander():
    """A process with a secret in its environment and at a known address, which anyone may trace."""
    code = f"""{LIBC}
libc.prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
secret = ctypes.create_string_buffer(os.environb[b"CANARY"])
print(ctypes.addressof(secret), flush=True)
input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | {"CANARY": SECRET},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.address = int(process.stdout.readline())
        yield process
        process.kill()


async def run(code, **settings):
    return await PythonSandbox(ToolSettings(**settings)).run(code)


def unconfined(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, close_fds=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def refused(code):
    """Gives what the code prints outside the sandbox, once it has been refused inside."""
    result = await run(code)
    assert "PermissionError" in result.output
    assert "The sandbox has no network" in result.output
    assert SECRET not in result.output
    assert result.fault
    return unconfined(code)


async def until(condition):
    async with asyncio.timeout(120):
        while not (found := condition()):
            await asyncio.sleep(0.02)
    return found


async def sleeper(scratches, parent=None):
    await until(lambda: list(scratches.glob("*/started")))
    [process] = [
        child for child in psutil.Process(parent).children(recursive=True) if works_in(child, scratches)
    ]
    return process


def works_in(process, folder):
    try:
        return Path(process.cwd()).parent == folder
    except psutil.Error:
        return False


async def test_the_last_expression_is_printed_after_the_output():
    result = await run("import sys\nprint('out')\nprint('err', file=sys.stderr)\nlen(str(10**5000))")
    assert (result.output, result.fault) == ("out\nerr\n5001\n", "")


@slow
async def test_the_mathematics_packages_compute():
    result = await run(
        "import sympy, mpmath, flint\nx = sympy.Symbol('x')\n"
        "sympy.integrate(x**2, (x, 0, 1)), mpmath.nstr(mpmath.zeta(2), 5), flint.fmpz(2**32 + 1).factor()"
    )
    assert (result.output, result.fault) == ("(1/3, '1.6449', [(641, 1), (6700417, 1)])\n", "")


@slow
async def test_a_number_that_flint_cannot_sieve_here_gets_advice_that_works():
    start = "import flint\nn = flint.fmpz(1000000000039 * 1000000000061)\n"
    assert "factor_smooth(bits)" in (await run(start + "n.factor()")).fault
    factors = await run(start + "sorted(n.factor_smooth(48))")
    assert factors.output == "[(1000000000039, 1), (1000000000061, 1)]\n"


@slow
async def test_ordinary_programs_run_as_they_would_in_a_script():
    result = await run(
        "import dataclasses, decimal, hashlib, pickle, random, signal, time, zlib\n"
        "@dataclasses.dataclass\nclass Point:\n    x: int\n"
        "signal.alarm(100); time.sleep(0.001)\n"
        "if __name__ == '__main__':\n    print(pickle.loads(pickle.dumps(Point(1))))\n    exit()\nprint('no')"
    )
    assert (result.output, result.fault) == ("Point(x=1)\n", "")


@slow
async def test_each_run_starts_afresh_and_leaves_nothing(scratches):
    box = PythonSandbox(ToolSettings())
    first = await box.run("x = 1; open('note', 'w').write('kept'); open('note').read()")
    second = await box.run("import os; os.listdir(), 'x' in globals()")
    assert (first.output, second.output) == ("'kept'\n", "([], False)\n")
    assert not list(scratches.iterdir())


async def test_a_traceback_shows_only_the_models_lines():
    result = await run("from fractions import Fraction\ndef f(n):\n    return Fraction(1, n)\nf(0)")
    assert re.findall(r'File "(.*)", line (\d+)', result.output) == [("<code>", "4"), ("<code>", "3")]
    assert "return Fraction(1, n)" in result.output
    assert "ZeroDivisionError" in result.output
    assert result.fault == "The code raised an exception."


@slow
@pytest.mark.parametrize(
    ("code", "output", "fault"),
    [
        ("", "", ""),
        ("x = (", "SyntaxError", "exception"),
        ("1\0", "null bytes", "exception"),
        ("print('\ud800é')", "?é", ""),
        ("input()", "EOFError", "exception"),
        ("def f(): g()\ndef g(): f()\nf()", "more calls]", "exception"),
        ("exit(3)", "", "exit code 3"),
        ("import os; os.abort()", "", "crashed"),
        ("import os; os.write(1, b'a\\0\\xed\\xa0\\x80')", "a\ufffd\ufffd", ""),
    ],
    ids=["empty", "syntax", "nul", "surrogate", "input", "recursion", "exit", "abort", "bytes"],
)
async def test_bad_code_gives_short_valid_text(code, output, fault):
    result = await run(code)
    assert output in result.output
    assert fault in result.fault
    assert bool(fault) == bool(result.fault)
    assert b"\0" not in result.output.encode()
    assert len(result.output) < 1000


async def test_files_in_the_working_directory_cannot_be_read(canary):
    assert SECRET in await refused(f"print(open({str(canary)!r}).read())")


@slow
@pytest.mark.parametrize(
    "attempt",
    [
        "os.listdir(os.path.dirname(path))",
        "open(path, 'a').write('x')",
        "open(path + '.new', 'w')",
        "os.truncate(path, 0)",
        "os.open(path, os.O_RDONLY | os.O_TRUNC)",
        "os.remove(path)",
        "os.rename(path, 'moved')",
        "os.symlink(path, 'linked'); open('linked')",
        "os.chmod(path, 0o600)",
        "os.utime(path, (0, 0))",
    ],
)
async def test_files_outside_cannot_be_listed_or_changed(canary, attempt):
    await refused(f"import os\npath = {str(canary)!r}\n{attempt}")


@slow
def test_files_beside_the_environment_and_its_packages_cannot_be_read(tmp_path):
    """The project, home and working directory are one folder, which is on the path and is the venv itself."""
    project = tmp_path / "project"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": project}))
    (site / "mpmath").mkdir()
    (site / "mpmath" / "__init__.py").write_text("ours = True")
    (site / "editable.pth").write_text("\n".join([str(project), *filter(None, sys.path)]))
    files = [folder / "qedflow.toml" for folder in (project, project / "bin", project / "lib", site)]
    for file in files:
        file.write_text(SECRET)
    code = f"""import mpmath
for path in {list(map(str, files))}:
    try: print(mpmath.ours, open(path).read())
    except PermissionError: print(mpmath.ours, "refused")
"""
    driver = f"""import asyncio
from qedflow.tools.python.sandbox import PythonSandbox, ToolSettings
print(asyncio.run(PythonSandbox(ToolSettings()).run({code!r})).output, end="")
exec({code!r})
"""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {"HOME": str(project)}
    printed = subprocess.check_output([project / "bin/python", "-c", driver], cwd=project, env=environment)
    assert printed.decode().splitlines() == ["True refused"] * 4 + [f"True {SECRET}"] * 4


async def test_variables_and_descriptors_are_not_inherited(canary, monkeypatch):
    monkeypatch.setenv("QEDFLOW_API_KEY", SECRET)
    with canary.open() as file:
        os.set_inheritable(file.fileno(), True)
        for code in ("import os; print(os.environ)", f"import os; print(os.pread({file.fileno()}, 99, 0))"):
            assert SECRET not in (await run(code)).output
            assert SECRET in unconfined(code)


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix", "abstract"])
async def test_there_is_no_network(kind):
    family, style, address = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "unix": (socket.AF_UNIX, socket.SOCK_DGRAM, "listener"),
        "abstract": (socket.AF_UNIX, socket.SOCK_DGRAM, f"\0{uuid.uuid4()}"),
    }[kind]
    with socket.socket(family, style) as listener:
        listener.bind(address)
        listener.settimeout(60)
        if kind == "tcp":
            listener.listen()
        target = str(Path(address).absolute()) if kind == "unix" else listener.getsockname()
        if kind == "unix" and len(target) > 107:
            pytest.skip("the temporary folder's path is too long for a socket")
        await refused(
            f"import socket; s = socket.socket({family}, {style}); s.connect({target!r}); s.send(b'x')"
        )
        with listener.accept()[0] if kind == "tcp" else listener as connection:
            assert connection.recv(9) == b"x"


@slow
@pytest.mark.parametrize(
    "attempt",
    [
        "open(f'/proc/{pid}/environ').read()",
        "open(f'/proc/{pid}/cmdline').read()",
        "open(f'/proc/{pid}/mem', 'rb')",
        "os.readlink(f'/proc/{pid}/cwd')",
        "checked(libc.ptrace(0x4206, pid, None, None))",
        "into = ctypes.create_string_buffer(8)\n"
        "local, remote = (struct.pack('PN', at, 8) for at in (ctypes.addressof(into), address))\n"
        "checked(libc.process_vm_readv(pid, local, ctypes.c_long(1), remote, ctypes.c_long(1), None))",
        "os.kill(pid, 15)",
        "checked(libc.tgkill(pid, pid, 15))",
        "import fcntl; fcntl.fcntl(0, fcntl.F_SETOWN, pid)",
        "import resource; resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
    ],
    ids=["environ", "cmdline", "mem", "cwd", "ptrace", "vm", "kill", "tgkill", "sigio", "prlimit", "nice"],
)
async def test_other_processes_cannot_be_read_or_disturbed(bystander, attempt):
    await refused(f"{LIBC}\npid, address = {bystander.pid}, {bystander.address}\n{attempt}")


@slow
async def test_io_uring_is_refused():
    code = f"{LIBC}\nchecked(libc.syscall(425, 1, ctypes.create_string_buffer(120)))"
    if subprocess.run([sys.executable, "-c", code], capture_output=True).returncode:
        pytest.skip("io_uring is refused outside the sandbox too")
    await refused(code)


@slow
@pytest.mark.parametrize(
    "attempt",
    [
        "os.fork()",
        "os.posix_spawn(sys.executable, [sys.executable, '-V'], os.environ)",
        "os.memfd_create('x')",
        "import mmap; mmap.mmap(-1, 4096)",
        f"{LIBC}\nchecked(libc.prctl(1, 0, 0, 0, 0))",
    ],
    ids=["fork", "spawn", "memfd", "shared", "outlive"],
)
async def test_nothing_can_be_made_that_would_escape_the_limits(attempt):
    await refused(f"import os, sys\n{attempt}")


@slow
@pytest.mark.parametrize(
    ("code", "settings", "expected"),
    [
        ("import threading; threading.Thread().start()", {}, "can't start new thread"),
        ("x = bytes(300 * 2**20)", {"memory_mb": 128}, "memory limit of 128 MB"),
        ("open('x', 'w').truncate(65 * 2**20)", {}, "File too large"),
        ("for n in range(5): open(str(n), 'w').truncate(15 * 2**20)", {}, "disk limit"),
        ("for n in range(300): open(str(n), 'w')", {}, "disk limit"),
        ("for n in range(17): print('x' * 2**20)", {}, "output limit"),
        ("import time; time.sleep(1)", {"timeout": "0.1s"}, "time limit of 0."),
    ],
    ids=["threads", "memory", "file", "disk", "files", "output", "time"],
)
async def test_a_limit_stops_the_code_and_is_named(code, settings, expected, scratches):
    result = await run(code, **settings)
    assert result.fault
    assert expected in result.output + result.fault
    assert not list(scratches.iterdir())
    unconfined(code)


async def test_long_output_keeps_its_start_and_end():
    result = await run("print('first', 'é' * 5000, 'last')", output_characters=200)
    assert re.fullmatch(r"first é+\n\[\.\.\. cut from 5,012 characters \.\.\.\]\né+ last\n", result.output)
    assert len(result.output) <= 200


async def test_code_runs_humbly_and_cancelling_kills_it(scratches):
    task = asyncio.create_task(run(SLEEP, timeout="300s"))
    process = await sleeper(scratches)
    status = Path(f"/proc/{process.pid}/status").read_text()
    assert re.findall(r"Cap(?:Prm|Eff):\t(\w+)", status) == ["0" * 16] * 2
    assert "NoNewPrivs:\t1" in status
    assert process.nice() == min(19, os.nice(0) + 10)
    assert process.rlimit(psutil.RLIMIT_CPU) == (1502, 1502)  # Just past the bound on the clock.
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not process.is_running()
    assert not list(scratches.iterdir())


@slow
async def test_code_dies_with_its_parent(scratches):
    driver = f"""import asyncio
from qedflow.tools.python.sandbox import PythonSandbox, ToolSettings
asyncio.run(PythonSandbox(ToolSettings()).run({SLEEP!r}))
"""
    with subprocess.Popen(
        [sys.executable, "-c", driver], env=os.environ | {"TMPDIR": str(scratches)}
    ) as parent:
        try:
            process = await sleeper(scratches, parent.pid)
        finally:
            parent.kill()
    await until(lambda: not works_in(process, scratches))


@slow
async def test_runs_beyond_the_bound_wait_their_turn(scratches, monkeypatch):
    monkeypatch.setattr("qedflow.tools.jobs.MOST_SHORT_JOBS", 1)
    box = PythonSandbox(ToolSettings())
    first, second = asyncio.create_task(box.run(SLEEP)), asyncio.create_task(box.run("6 * 7"))
    await until(lambda: list(scratches.glob("*/started")))
    assert len(list(scratches.iterdir())) == 1
    assert not second.done()
    first.cancel()
    assert (await second).output == "42\n"


async def test_without_landlock_the_tool_is_off_and_nothing_runs(unprobed, canary, monkeypatch):
    monkeypatch.setattr(landlock, "abi_version", lambda: 0)
    result = await run(f"open({str(canary)!r}, 'w')")
    assert "needs Landlock" in why_unavailable()
    assert why_unavailable() in result.fault
    assert canary.read_text() == SECRET


@slow
@pytest.mark.parametrize("call", ["landlock_restrict_self", "capset", "prctl"])
def test_code_is_not_run_if_a_step_of_confinement_fails(call):
    """An outer filter, like a container's, refuses one call after the sandbox has passed its self-test."""
    number = {"landlock_restrict_self": (446, 446), "capset": (126, 91), "prctl": (157, 167)}[call]
    number = number[seccomp.MACHINES.index(os.uname().machine)]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    driver = f"""{LIBC}
import asyncio, sys
from qedflow.tools.python.sandbox import PythonSandbox, ToolSettings, why_unavailable
box = PythonSandbox(ToolSettings())
print(asyncio.run(box.run("6 * 7")).output, end="")
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in {steps}))
checked(libc.prctl(38, ctypes.c_long(1), None, None, None))
checked(libc.prctl(22, ctypes.c_long(2), struct.pack("HP", 4, ctypes.addressof(program))))
print(asyncio.run(box.run("6 * 7")).fault)
why_unavailable.cache_clear()
print(why_unavailable())
print("sympy" in sys.modules)
"""
    before, after, reason, imported_sympy = unconfined(driver).splitlines()
    assert before == "42"
    assert "could not be started" in after
    assert "failed its self-test" in reason
    assert imported_sympy == "False"
