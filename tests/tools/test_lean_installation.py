"""Finding Lean and a project, and what the command and the doctor say without them."""

import asyncio
import json
from pathlib import Path

import pytest
from lean import needs_lean
from typer.testing import CliRunner

from qedflow.cli.main import make_app
from qedflow.core.config.settings import LeanSettings
from qedflow.core.errors import ConfigError
from qedflow.flows.doctor.lean import try_lean
from qedflow.tools.lean.installation import find_installation
from qedflow.tools.lean.judge import SandboxedLean, kernel_caution


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def toolchain(folder, program=""):
    write(folder / "bin" / "lean", program)
    write(folder / "lib" / "lean" / "Init.olean")


@pytest.fixture
def elan(tmp_path):
    """Its shim would fail if it were run."""
    for name in ("elan", "lean"):
        write(tmp_path / ".elan" / "bin" / name, "#!/bin/sh\nexit 1")
    for version in ("v4.9.0", "v4.33.0", "v4.34.0-rc1"):
        toolchain(tmp_path / ".elan" / "toolchains" / f"leanprover--lean4---{version}")
    write(tmp_path / ".elan" / "settings.toml", 'default_toolchain = "stable"')
    return {"HOME": str(tmp_path), "PATH": str(tmp_path / ".elan" / "bin")}


@pytest.fixture
def project(tmp_path):
    write(tmp_path / "project" / "lakefile.lean")
    write(tmp_path / "project" / ".lake" / "packages" / "mathlib" / ".lake/build/lib/lean/Mathlib.olean")
    manifest = {
        "packagesDir": ".lake/packages",
        "packages": [{"type": "git", "name": "mathlib", "subDir": None}],
    }
    write(tmp_path / "project" / "lake-manifest.json", json.dumps(manifest))
    return tmp_path / "project"


def test_elans_toolchain_is_the_projects_or_the_default_and_is_never_fetched(elan, project):
    assert find_installation(None, elan).prefix.name.endswith("v4.33.0")
    write(project / "lean-toolchain", "leanprover/lean4:v4.9.0\r\n")
    found = find_installation(project, elan)
    assert found.prefix.name.endswith("v4.9.0")
    assert found.libraries == (project / ".lake/packages/mathlib/.lake/build/lib/lean",)
    write(project / "lean-toolchain", "leanprover/lean4:v4.20.0")
    with pytest.raises(ConfigError, match=r"Run: elan toolchain install leanprover/lean4:v4\.20\.0"):
        find_installation(project, elan)


@pytest.mark.parametrize(
    ("manifest", "words"), [("{}", "lake build"), ("[", "lake update"), ('{"packages": [1]}', "lake update")]
)
def test_a_project_that_cannot_be_used_says_what_to_run(elan, project, manifest, words):
    write(project / "lake-manifest.json", manifest)
    with pytest.raises(ConfigError, match=words):
        find_installation(project, elan)


def test_without_lean_nothing_is_verified_and_the_doctor_says_how_to_install_it(monkeypatch, project):
    monkeypatch.setenv("PATH", str(project))
    Path("A.lean").write_text("theorem goal : True := trivial")
    done = CliRunner().invoke(make_app(["lean"]), ["lean", "check", "A.lean", "A.lean", "--json"])
    found = json.loads(done.stdout)
    assert (done.exit_code, found["verified"], found["outcome"]) == (2, False, "not_run")
    optional, needed = (asyncio.run(try_lean(LeanSettings(project=it))) for it in (None, project))
    assert (optional.status, needed.status) == ("ok", "failure")
    assert all("elan" in words for words in (found["reason"], optional.message, needed.fix))


@pytest.mark.slow
async def test_a_lean_that_cannot_compile_the_judge_verifies_nothing(monkeypatch, tmp_path):
    toolchain(tmp_path / "old", '#!/bin/sh\necho "Lean (version 4.1.0, Release)"')
    monkeypatch.setenv("PATH", str(tmp_path / "old" / "bin"))
    verdict = await SandboxedLean(LeanSettings()).judge(
        "theorem a : True := sorry", "theorem a : True := trivial"
    )
    assert (verdict.outcome, verdict.version) == ("not_run", "4.1.0")
    assert "does not compile with this Lean" in verdict.reason


def test_kernels_with_published_faults_are_named():
    versions = ("4.9.0", "4.33.0", "4.33.1", "4.34.0-rc1")
    assert [bool(kernel_caution(it)) for it in versions] == [True, True, False, False]


@needs_lean
async def test_the_doctor_tries_the_judge():
    assert "The judge works with Lean 4." in (await try_lean(LeanSettings())).message
