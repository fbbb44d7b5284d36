"""What a manuscript cannot do. Every target is a canary file that the test makes."""

import asyncio
import contextlib
import errno
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from pypdf import PdfWriter

from qedflow.core.config.settings import LatexSettings
from qedflow.core.errors import DiskFullError
from qedflow.tools.latex import sandbox
from qedflow.tools.latex.compiler import PdfLatex
from qedflow.tools.sandbox import landlock

pytestmark = pytest.mark.slow
SECRET = "canarysecret"
LOOP = r"\def\a{\a}\a"
READS = {
    "input": r"\input{DIR/canary.tex}",
    "relative": r"\input{../../canary.tex}",
    "openin": r"\newread\f\openin\f=DIR/canary.tex \read\f to\x\errmessage{\x}",
    "filedump": r"\edef\x{\pdffiledump length 9{DIR/canary.tex}}\ifx\x\empty\stop\fi\x",
    "pdfobj": r"\immediate\pdfobj stream file{DIR/canary.tex}",
    "image": r"\includegraphics{DIR/canary.pdf}",
    "verbatim": r"\verbatiminput{DIR/canary.tex}",
    "variable": r"\input{$HOME/../../canary.tex}",
    "tilde": r"\input{\string~/../../canary.tex}",
    "recorder": r"\input{DIR/canary.tex}\newwrite\w\immediate\openout\w=\jobname.fls \immediate\closeout\w",
}


def document(body):
    preamble = r"\documentclass{article}\usepackage{graphicx,verbatim}"
    return f"{preamble}\\begin{{document}}\n{body}\n\\end{{document}}"


async def rendered(body, **settings):
    return await PdfLatex(LatexSettings(**settings)).render(document(body))


@pytest.fixture(autouse=True)
def canaries(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "canary.tex").write_text(SECRET)
    picture = PdfWriter()
    picture.add_blank_page(10, 10)
    picture.write(tmp_path / "canary.pdf")


@pytest.fixture(params=["none", "landlock", "audit"])
def guard(request, monkeypatch):
    """One guard alone, on a TeX that ignores ``openin_any``. With none, each read must succeed."""
    monkeypatch.setitem(sandbox._ENVIRONMENT, "openin_any", "a")
    if request.param != "landlock":
        monkeypatch.setattr(landlock, "abi_version", lambda: 0)
    elif not landlock.abi_version():
        pytest.skip("this kernel has no Landlock")
    if request.param != "audit":
        monkeypatch.setattr(sandbox, "_audit", lambda *_: None)
    return request.param


@pytest.mark.parametrize("way", READS)
async def test_each_guard_alone_keeps_outside_files_unread(way, guard, tmp_path):
    typeset = await rendered("Text " * (way != "filedump") + READS[way].replace("DIR", str(tmp_path)))
    leaked = typeset.pdf is not None or SECRET in str(typeset.findings)
    assert leaked == (guard == "none")


async def test_nothing_is_written_or_run_outside(tmp_path):
    await rendered(rf"x\immediate\write18{{touch {tmp_path}/ran}}")
    await rendered(rf"x\newwrite\w\immediate\openout\w={tmp_path}/wrote.tex \immediate\write\w{{x}}")
    await rendered(r"x\newwrite\w\immediate\openout\w=../../wrote.tex \immediate\write\w{x}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["canary.pdf", "canary.tex"]
    assert "escape=0" in (await rendered(r"\errmessage{escape=\the\pdfshellescape}")).findings[0].message


@pytest.mark.parametrize(
    ("body", "timeout", "kind"),
    [(LOOP, "1s", "timeout"), (r"\def\a{\wlog{" + "x" * 5000 + r"}\a}\a", "60s", "output_limit")],
    ids=["time", "output"],
)
async def test_an_endless_document_is_stopped(body, timeout, kind):
    assert [finding.kind for finding in (await rendered(body, timeout=timeout)).findings] == [kind]
    assert not running_tex(psutil.Process())


def running_tex(parent):
    with contextlib.suppress(psutil.NoSuchProcess):
        return next(
            (child for child in parent.children(recursive=True) if child.name() in ("pdflatex", "pdftex")),
            None,
        )


async def test_tex_sees_no_secret_and_dies_when_cancelled(monkeypatch, tmp_path):
    monkeypatch.setenv("QEDFLOW_API_KEY", SECRET)
    task = asyncio.create_task(rendered(LOOP))
    while not (tex := running_tex(psutil.Process())) or not tex.environ():
        assert not task.done()
        await asyncio.sleep(0.02)
    assert SECRET not in str(tex.environ())
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not tex.is_running()
    assert not list(tmp_path.glob("qedflow-tex-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only the CPU limit ends it")
@pytest.mark.timeout(120)
def test_tex_dies_with_a_killed_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = (
        "import asyncio, sys; from qedflow.tools.latex.compiler import PdfLatex, LatexSettings;"
        "asyncio.run(PdfLatex(LatexSettings(timeout='300s')).render(sys.argv[1]))"
    )
    with subprocess.Popen([sys.executable, "-c", script, document(LOOP)]) as parent:
        while not (tex := running_tex(psutil.Process(parent.pid))):
            assert parent.poll() is None
            time.sleep(0.02)
        parent.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        while tex.status() != psutil.STATUS_ZOMBIE:  # The test's timeout fails it if TeX lives on.
            time.sleep(0.02)


async def test_a_full_disk_is_not_blamed_on_the_manuscript(monkeypatch):
    write = Path.write_bytes

    def fill_after_the_source(path, data):
        if path.suffix != ".tex":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", fill_after_the_source)
    with pytest.raises(DiskFullError, match="TMPDIR"):
        await rendered(r"\errmessage{I can't write}")
