"""How to start an agent, and which files it needs to see."""

import os
import shutil
import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from qedflow.core.config.settings import AgentSettings
from qedflow.core.errors import ConfigError
from qedflow.tools.latex.installation import find_tex
from qedflow.tools.sandbox.profile import SYSTEM
from qedflow.tools.sandbox.running import why_unavailable

_NETWORK_FILES = tuple(f"/etc/{name}" for name in ("hosts", "resolv.conf", "ssl/certs", "ssl/openssl.cnf"))


def resolve_agent(settings: AgentSettings) -> AgentSettings:
    """With the preset filled in and the program's full path. Raises ``ConfigError`` if it cannot run here."""
    if why := why_unavailable():
        raise ConfigError(f"An agent is never run unconfined. {why}")
    preset = AgentSettings()
    if settings.preset:
        text = (files("qedflow.tools.agent") / f"{settings.preset}.toml").read_text(encoding="utf-8")
        preset = AgentSettings.model_validate(tomllib.loads(text))
    command = settings.command or preset.command
    if not command:
        raise ConfigError('The strategy agent needs a command. Set agent.command, or agent.preset = "codex".')
    program = shutil.which(os.path.expanduser(command[0]))  # noqa: PTH111
    if program is None:
        advice = (
            "Give its full path in agent.command."
            if settings.command
            else "Run: npm install -g @openai/codex"
        )
        raise ConfigError(
            f"The agent's program {command[0]!r} is not on the PATH, or cannot be run. {advice}"
        )
    read = tuple(map(os.path.expanduser, settings.read))
    for path in read:
        if not (Path(path).is_absolute() and Path(path).exists()):
            raise ConfigError(f"agent.read names {path}, which is not the full path of a file or a folder.")
    return settings.model_copy(
        update={
            "command": (str(Path(program).absolute()), *command[1:]),
            "env": preset.env | settings.env,
            "files": preset.files | settings.files,
            "read": read,
        }
    )


def search_path(agent: AgentSettings) -> str:
    """Our Python comes first, for its algebra packages."""
    programs = (Path(sys.executable), *_programs(agent), find_tex().pdflatex)
    return os.pathsep.join(
        dict.fromkeys((*(str(it.parent) for it in programs), "/usr/local/bin", "/usr/bin", "/bin"))
    )


def readable(agent: AgentSettings) -> list[str]:
    tex = find_tex()
    paths = [*SYSTEM, *_NETWORK_FILES, *agent.read, tex.pdflatex.resolve().parent, *tex.trees]
    paths += [word for word in agent.command[1:] if word.startswith("/") and os.path.isfile(word)]  # noqa: PTH113
    for program in (Path(sys.executable), *_programs(agent)):
        paths += _installation(program)
    return list(dict.fromkeys(map(str, paths)))


def _programs(agent: AgentSettings) -> Iterator[Path]:
    """The program, and the interpreter that its first line names."""
    yield (program := Path(agent.command[0]))
    with suppress(OSError), program.open("rb") as file:
        line = file.readline(512)
        words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
        named = next((word for word in words if word[0] != "-" and Path(word).name != "env"), None)
        if named and (interpreter := shutil.which(named)):
            yield Path(interpreter).absolute()


def _installation(program: Path) -> Iterator[Path]:
    """Never its whole folder unless that is known to be a package's, since it may hold the user's keys."""
    yield (real := program.resolve())
    yield from [folder for folder in real.parents if folder.name == "node_modules"][-1:]
    for prefix in (program.parent.parent, real.parent.parent):
        if any(prefix.glob("lib*/python3*")):
            yield from (prefix / name for name in ("bin", "lib", "lib64", "pyvenv.cfg"))
