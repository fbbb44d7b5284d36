import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PINS = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
SOURCE_FOLDERS = sorted(marker.parent for marker in ROOT.glob("*/__init__.py"))


def source_files():
    inner = [path for folder in SOURCE_FOLDERS for path in folder.rglob("*") if path.is_file()]
    paths = [path.relative_to(ROOT) for path in [*inner, *ROOT.glob("*.py"), ROOT / "py.typed"]]
    return [path for path in paths if not any(part.startswith((".", "__pycache__")) for part in path.parts)]


def test_the_package_list_equals_the_tree():
    in_tree = {".".join(("qedflow", *path.parent.parts)) for path in source_files() if path.suffix == ".py"}
    assert sorted(PYPROJECT["tool"]["setuptools"]["packages"]) == sorted(in_tree)


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_template_and_preset_under_one_name(tmp_path):
    copy = tmp_path / "copy"
    # The folders that must stay out of the wheel are copied too.
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "out", "runs")
    shutil.copytree(ROOT, copy, ignore=left_out)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=copy, check=True)

    (wheel,) = (copy / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if not name.split("/")[0].endswith(".dist-info")}
    assert shipped == {f"qedflow/{path.as_posix()}" for path in source_files()}
    assert "qedflow/core/config/presets/smoke.toml" in shipped
    assert any(name.startswith("qedflow/prompts/templates/") for name in shipped)


def test_every_requirement_has_a_pin_that_satisfies_it():
    versions = {}
    for pin in map(Requirement, PINS):
        versions.setdefault(canonicalize_name(pin.name), []).extend(exact.version for exact in pin.specifier)
    project = PYPROJECT["project"]
    # These pin their own PyTorch or transformers, so they cannot share the pins of the other extras.
    apart = ("quantize", "sglang")
    shared = {name: lines for name, lines in project["optional-dependencies"].items() if name not in apart}
    extras = [line for lines in shared.values() for line in lines]
    for required in map(Requirement, [*project["dependencies"], *extras]):
        pinned = versions.get(canonicalize_name(required.name))
        assert pinned, f"{required} has no pin; docs/contributing.md says how to refresh constraints.txt"
        assert all(version in required.specifier for version in pinned), f"{required} is pinned at {pinned}"


def test_the_pins_name_no_host_path_or_local_build():
    plain_pin = re.compile(r"[a-z0-9-]+==[0-9a-z.]+( ; [\w .'=!<>()*]+)?")
    assert PINS
    assert [line for line in PINS if not plain_pin.fullmatch(line)] == []
