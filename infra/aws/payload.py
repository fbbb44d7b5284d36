"""What travels to the instance: keys for Parameter Store, and files without keys for S3."""

import base64
import io
import json
import subprocess
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from pydantic import SecretStr

from qedflow.core.config.settings import Settings
from qedflow.core.config.toml_file import read_toml
from qedflow.core.config.variables import read_variable
from qedflow.core.context.documents import Kind
from qedflow.core.context.sources import Use
from qedflow.core.errors import ConfigError
from qedflow.core.frozen import Frozen
from qedflow.core.output.login import PASSWORD_VARIABLE, choose_password
from qedflow.core.problems.problem import Problem
from qedflow.tools.context_files import RunContext

UI_PORT = 4200

_FOLDERS = (("run", "prompts", (".j2",)), ("literature", "papers", (".pdf", ".tex", ".txt", ".md")))
_BUILD_FILES = ("Dockerfile", ".dockerignore", "pyproject.toml", "constraints.txt", "README.md")


class Payload(Frozen):
    input: str
    config: str
    files: dict[str, Path | bytes]
    """Prompts, papers and context, by their path from the configuration file."""
    keys: dict[str, SecretStr]
    """By the variable that holds each in the container."""


def pack(
    problems: Sequence[Problem],
    settings: Settings,
    environ: Mapping[str, str],
    context: RunContext | None = None,
) -> Payload:
    """Every layer of the configuration becomes one file, which names a variable for each key."""
    config = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    config.pop("input", None)  # The problems travel as they were read, under our own keys.
    config.setdefault("prefect", {})["port"] = UI_PORT
    config.get("literature", {}).pop("openalex_key_env", None)
    keys = {}
    for number, (name, endpoint) in enumerate(settings.endpoints.items(), 1):
        config["endpoints"][name].pop("api_key_env", None)
        if endpoint.api_key.get_secret_value():
            config["endpoints"][name]["api_key_env"] = variable = f"ENDPOINT_KEY_{number}"
            keys[variable] = endpoint.api_key
    if settings.notify.urls:
        urls = [url.get_secret_value() for url in settings.notify.urls]
        keys["QEDFLOW_NOTIFY__URLS"] = SecretStr(json.dumps(urls))
    if settings.notify.heartbeat_url:
        keys["QEDFLOW_NOTIFY__HEARTBEAT_URL"] = settings.notify.heartbeat_url
    others = {
        "OPENALEX_API_KEY": settings.literature.openalex_key_env,
        PASSWORD_VARIABLE: PASSWORD_VARIABLE,
    }
    for there, here in others.items():
        if value := read_variable(environ, here):
            if not value.isprintable():
                raise ConfigError(f"{here} holds a line break or a control character. Set it again.")
            keys[there] = SecretStr(value)
    # Made here, since one made on the instance could be told only through its log.
    keys.setdefault(PASSWORD_VARIABLE, SecretStr(choose_password({})))
    files: dict[str, Path | bytes] = {**_pack_context(config, problems, context or RunContext())}
    for section, key, suffixes in _FOLDERS:
        if (folder := getattr(getattr(settings, section), key)) is not None:
            if not folder.is_dir():
                raise ConfigError(f"{section}.{key} names {folder}, which is not a folder. Mend the path.")
            files |= {f"{key}/{name}": folder / name for name in _visible_files(folder, suffixes)}
            config[section][key] = key
    entries = [problem.model_dump(include={"id", "latex", "language"}) for problem in problems]
    return Payload(
        input=json.dumps({"problems": entries}), config=tomlkit.dumps(config), files=files, keys=keys
    )


def _pack_context(
    config: dict[str, Any], problems: Sequence[Problem], context: RunContext
) -> dict[str, bytes]:
    """It travels as it was read, as plain texts and images, and ``config`` is made to name those."""
    files: dict[str, bytes] = {}

    def packed(name: str, text: str, media_type: str) -> str:
        suffix = f".{media_type.partition('/')[2] or 'txt'}"
        path = f"context/{len(files)}/{Path(name).name}".removesuffix(suffix) + suffix
        files[path] = base64.b64decode(text) if media_type else text.encode()
        return path

    def add(problem: str | None, use: Use, value: str) -> None:
        table = config.setdefault("context", {})
        table = table if problem is None else table.setdefault("problems", {}).setdefault(problem, {})
        table.setdefault(use.value, []).append(value)

    for key in ("problems", *Use):
        config.get("context", {}).pop(key, None)
    for it in context.documents:
        use = Use.PAPERS if it.kind is Kind.PAPER else Use.NOTES
        add(it.problem, use, packed(it.name, context.texts[it.text], it.media_type))
    for premise in context.premises:
        add(premise.problem, Use.PREMISE, premise.statement)
    for problem in (problem for problem in problems if problem.figures):
        figures = [packed(it.name, it.data, it.media_type) for it in problem.figures]
        config.setdefault("input", {"figures": {}})["figures"][problem.id] = figures
    return files


def _visible_files(folder: Path, suffixes: Sequence[str]) -> list[str]:
    found = (p.relative_to(folder) for p in folder.rglob("*") if p.suffix.lower() in suffixes and p.is_file())
    return sorted(path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts))


def clone_root() -> Path:
    """An editable install links each file to the clone."""
    return Path(__file__).resolve().parents[2]


def source_files(root: Path) -> dict[str, Path]:
    """What the Dockerfile installs, or nothing outside a clone. A tracked qedflow.toml may hold keys."""
    if not (root / "Dockerfile").is_file():
        return {}
    packaging = read_toml(root / "pyproject.toml")["tool"]["setuptools"]
    paths: set[Path] = set()
    for package in packaging["packages"]:
        for pattern in ("*.py", *packaging["package-data"].get(package, ())):
            paths.update(root.joinpath(*package.split(".")[1:]).glob(pattern))
    names = {path.relative_to(root).as_posix() for path in paths if path.name != "qedflow.toml"}
    if (root / ".git").exists():
        names &= _tracked(root)
    return {name: root / name for name in sorted({*names, *_BUILD_FILES}) if (root / name).is_file()}


def _tracked(root: Path) -> set[str]:
    try:
        listing = subprocess.run(["git", "ls-files", "-z"], cwd=root, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise ConfigError(f"git ls-files fails in {root}. Run it to see why, or give --image.") from None
    return set(listing.stdout.decode(errors="replace").split("\0"))


def archive(files: Mapping[str, Path | bytes]) -> bytes:
    """Links are followed, and every user can read the result."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as tar:
        for name, path in files.items():
            try:
                data = path if isinstance(path, bytes) else path.read_bytes()
            except OSError as error:
                raise ConfigError(f"{path!s} cannot be read: {error.strerror}. Check its mode.") from None
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
