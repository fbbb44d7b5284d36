import asyncio
import shutil

import pytest

from qedflow.core.config.settings import Settings
from qedflow.core.ports import Job
from qedflow.flows.doctor.algebra import try_algebra
from qedflow.tools.algebra.workbench import Workbench
from qedflow.tools.python.sandbox import PythonSandbox
from qedflow.tools.sandbox.running import why_unavailable

pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason="It needs the sandbox.")


async def run(system, code, files=None, seconds=60, **tools):
    bench = Workbench(Settings(tools=tools))
    if system not in bench.systems:
        pytest.skip(f"{system} is not installed.")
    return await bench.run(system, code, Job(files=files or {}, seconds=seconds))


@pytest.mark.slow
async def test_the_doctor_computes_in_each_system_that_is_installed():
    settings = Settings(algebra={"without": ["sage"]})
    working, *others = await try_algebra(settings)
    assert all(found.system.title in working.message for found in Workbench(settings).installed.values())
    assert all("not installed" in other.message for other in others)


async def test_only_what_is_installed_is_offered_and_the_doctor_says_how_to_add_the_rest(
    monkeypatch, tmp_path
):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/gap").write_text("#!/bin/sh\necho 'cannot read init.g'; exit 1\n")
    (tmp_path / "bin/gap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    systems = Workbench(Settings()).systems
    assert list(systems) == ["gap", "z3"] and "small groups" not in systems["gap"]
    told = " ".join(f"{it.status} {it.message} {it.fix}" for it in await try_algebra(Settings()))
    assert "ok Models can compute with z3." in told and "cannot read init.g" in told
    assert "gap-smallgrp" in told and "pari-gp" in told and "sagemath" in told
    assert not Workbench(Settings(tools={"python": False})).systems


@pytest.mark.parametrize(
    ("system", "code", "said"),
    [
        ("pari_gp", "1/0\nprint(7)", "impossible inverse"),
        ("pari_gp", "print(1)\n/* the rest", "run-away"),
        ("singular", "foo; 7;", "`foo` is undefined"),
        ("singular", "if (1) { print(2);", "premature end"),
        ("nauty", "geng -q 99 | wc -l", ">E geng"),
        ("nauty", 'echo "$(geng -q 99 | wc -l) graphs"', ">E geng"),
        ("z3", "(assert (> x 0)) (check-sat)", "unknown constant"),
        pytest.param("gap", "1/0;\nPrint(7);", "must not be zero", marks=pytest.mark.slow),
        pytest.param("gap", "Print(1); for i in [1..3] do Print(i);", "Syntax error", marks=pytest.mark.slow),
        pytest.param("macaulay2", "1/0", "division by zero", marks=pytest.mark.slow),
    ],
)
async def test_an_error_is_never_a_hang_or_a_success(system, code, said):
    ran = await run(system, code)
    assert "error" in ran.fault and not ran.undecided and said in ran.output


async def test_a_limit_or_a_missing_package_is_no_error_in_the_script():
    looping, lacking = await run("pari_gp", "while(1,)", seconds=0.2), await run("singular", 'LIB "no.lib";')
    assert looping.undecided and looping.out_of_time and "time limit" in looping.fault
    assert lacking.undecided and "not installed" in lacking.fault
    assert (await run("pari_gp", 'read("table.txt")')).undecided


@pytest.mark.slow
async def test_gap_does_not_quote_the_script_for_each_global_that_is_bound_later():
    code = 'for n in [2] do G := SymmetricGroup(n); Print(Number(G, x -> x in G), "\\n"); od;\nRead("no.g");'
    ran = await run("gap", code)
    assert ran.output.startswith("2\nError") and ran.undecided


@pytest.mark.parametrize(("folder", "readable"), [("downloads", False), ("gap-4.13", True)])
async def test_a_system_reads_the_folder_that_it_is_in_only_if_that_is_its_own(
    monkeypatch, tmp_path, folder, readable
):
    (place := tmp_path / folder).mkdir()
    (place / "notes").write_text("private")
    (place / "gap").write_text(f"#!/bin/sh\ncat {place}/notes\n")
    (place / "gap").chmod(0o755)
    monkeypatch.setenv("PATH", str(place))
    assert ("private" in (await run("gap", "")).output) == readable


async def test_only_plain_files_within_the_limit_are_kept_and_no_link_is_followed(tmp_path):
    (secret := tmp_path / "secret").write_text("key")
    code = f"cat given >copy; ln -s {secret} link; mkfifo pipe; mkdir sub; truncate -s 2M big; cat {secret}"
    ran = await run("nauty", code.replace("; ", " || true; "), {"given": b"\xff1"}, files_mb=1)
    assert ran.files == {"copy": b"\xff1", "given": b"\xff1"}
    assert {"big", "sub"} <= set(ran.dropped) and "key" not in ran.output and "denied" in ran.output


@pytest.mark.slow
async def test_python_has_z3_and_keeps_files():
    code = (
        "import z3; n = z3.Int('n'); z3.solve(5 * n == int(open('in').read())); open('out', 'w').write('x')"
    )
    sandbox = PythonSandbox(Settings().tools)
    ran = await sandbox.run(code, Job(files={"in": b"3205"}))
    assert "[n = 641]" in ran.output and ran.files == {"in": b"3205", "out": b"x"}
    beside = "import pathlib; print((pathlib.Path(__file__).parent / 'in').read_text())"
    assert (await sandbox.run(beside, Job(files={"in": b"7"}))).output == "7\n"
    assert (await sandbox.run(beside, Job())).undecided
    assert (await sandbox.run("import numpy", Job())).undecided
    assert not (await sandbox.run("assert False", Job())).undecided


@pytest.mark.skipif(not shutil.which("gp"), reason="It needs PARI/GP.")
async def test_long_jobs_never_hold_up_a_short_one(tmp_path):
    bench = Workbench(Settings(), tmp_path)
    long = [asyncio.create_task(bench.run("pari_gp", "while(1,)", Job(long=True))) for _ in range(5)]
    await asyncio.sleep(0)
    assert (await bench.run("pari_gp", "6 * 7", Job())).output == "42\n"
    assert not any(task.done() for task in long)
    for task in long:
        task.cancel()
    await asyncio.gather(*long, return_exceptions=True)
