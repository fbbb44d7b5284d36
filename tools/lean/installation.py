"""Finding Lean and a project's libraries. Neither elan nor Lake is run, since both may download."""

import filecmp
import json
import os
import re
import shutil
import subprocess
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qedflow.core.errors import ConfigError

HOW_TO_INSTALL = (
    "Install Lean 4 with elan (https://lean-lang.org/install), or with: "
    "micromamba create -n lean -c conda-forge lean4. Then put lean on PATH."
)


class NoLeanError(ConfigError):
    """Lean is not installed, as opposed to being set up wrongly."""


@dataclass(frozen=True)
class Installation:
    prefix: Path
    """The toolchain's folder, with ``bin`` and ``lib``."""
    libraries: tuple[Path, ...] = ()
    """The compiled modules of the project and its packages."""

    @property
    def program(self) -> Path:
        return self.prefix / "bin" / "lean"


def find_installation(project: Path | None, environ: Mapping[str, str]) -> Installation:
    """Raises ``ConfigError`` with what to do."""
    libraries = _libraries(project) if project else ()
    found = shutil.which("lean", path=environ.get("PATH"))
    if found is None:
        raise NoLeanError("Lean is not on PATH. " + HOW_TO_INSTALL)
    program = Path(found).resolve()
    try:
        prefix = _elan_toolchain(project, environ) if _is_elan(program) else _prefix_of(program)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise ConfigError(f"Cannot tell where {found} keeps Lean: {error}. {HOW_TO_INSTALL}") from error
    if not _is_toolchain(prefix):
        raise ConfigError(f"{found} is not Lean 4, or its library is missing. {HOW_TO_INSTALL}")
    return Installation(prefix.resolve(), libraries)


def _is_toolchain(prefix: Path) -> bool:
    return (prefix / "bin" / "lean").is_file() and (prefix / "lib" / "lean" / "Init.olean").is_file()


def _prefix_of(program: Path) -> Path:
    if _is_toolchain(program.parents[1]):
        return program.parents[1]
    wrapper = subprocess.run(
        [program, "--print-prefix"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True
    )
    return Path(os.fsdecode(wrapper.stdout).strip())


def _is_elan(program: Path) -> bool:
    """Its ``lean`` is a link to ``elan``, or a copy."""
    elan = program.with_name("elan")
    return elan.is_file() and (elan.samefile(program) or filecmp.cmp(elan, program, shallow=False))


def _elan_toolchain(project: Path | None, environ: Mapping[str, str]) -> Path:
    home = Path(environ.get("ELAN_HOME") or Path(environ.get("HOME", "/"), ".elan"))
    name = environ.get("ELAN_TOOLCHAIN", "")
    if project and (project / "lean-toolchain").is_file():
        name = (project / "lean-toolchain").read_text(encoding="utf-8-sig").strip()
    if not name and (home / "settings.toml").is_file():
        name = tomllib.loads((home / "settings.toml").read_text()).get("default_toolchain", "")
    if not name:
        raise NoLeanError("elan has no default toolchain. Run: elan default stable")
    origin, _, release = name.rpartition(":")
    origin = origin or "leanprover/lean4"
    origin += "-nightly" if release.startswith("nightly") and not origin.endswith("-nightly") else ""
    toolchains, stem = home / "toolchains", origin.replace("/", "--") + "---"
    folders = [toolchains / it for it in (name.replace("/", "--"), stem + release, f"{stem}v{release}")]
    if release in ("stable", "beta", "nightly"):
        installed = [it for it in toolchains.glob(f"{stem}*") if release != "stable" or "-rc" not in it.name]
        folders += sorted(installed, key=lambda it: [*map(int, re.findall(r"\d+", it.name))], reverse=True)
    for folder in filter(_is_toolchain, folders):
        return folder
    raise ConfigError(f"elan does not have the toolchain {name}. Run: elan toolchain install {name}")


def _libraries(project: Path) -> tuple[Path, ...]:
    if not any((project / f"lakefile.{kind}").is_file() for kind in ("toml", "lean")):
        raise ConfigError(f"lean.project: {project} has no lakefile. Name the folder of a Lake project.")
    manifest = project / "lake-manifest.json"
    packages = []
    try:
        listed = json.loads(manifest.read_bytes()) if manifest.exists() else {}
        fetched = project / (listed.get("packagesDir") or ".lake/packages")
        for it in listed.get("packages", ()):
            if it["type"] == "path":
                packages.append(project / it["dir"])
            else:
                packages.append(fetched / it["name"].strip("«»") / (it.get("subDir") or ""))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"Cannot read {manifest} ({error}). Run `lake update` in {project}.") from error
    built = tuple(it.resolve() for it in map(_compiled, [*packages, project]) if it.is_dir())
    if not built:
        raise ConfigError(f"lean.project: nothing is built in {project}. Run `lake build` there.")
    if any(os.pathsep in str(it) for it in built):
        raise ConfigError(f"lean.project: Lean cannot search a path with a colon. Move {project}.")
    return built


def _compiled(package: Path) -> Path:
    options = {}
    with suppress(OSError, ValueError):
        options = tomllib.loads((package / "lakefile.toml").read_text())
    return package / str(options.get("buildDir", ".lake/build")) / str(options.get("leanLibDir", "lib/lean"))
