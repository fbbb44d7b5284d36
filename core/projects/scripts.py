"""The scripts that come with a paper, so that a review can run them."""

import re
from contextlib import suppress
from pathlib import Path

from qedflow.core.errors import InputError
from qedflow.core.gate.scripts import LEFT_OUT, MOST_SCRIPTS, carried_files, is_plain, mentions, system_of
from qedflow.core.projects.folder import Project
from qedflow.core.projects.syntax import SCRIPT_SYSTEMS
from qedflow.core.text import read_text

MOST_BYTES = 200_000
"""Of scripts and data together, since every checker reads them."""
_ANCILLARY = "anc/"
_SUFFIX = re.compile(rf"\w(?:{'|'.join(map(re.escape, SCRIPT_SYSTEMS))})\b", re.IGNORECASE)
_NO_DATA = (".tex", ".pdf", ".png", ".jpg", ".eps")
_NOTEBOOKS = (".nb", ".ipynb")


def find_scripts(project: Project, text: str, *, whole_folder: bool) -> dict[str, str]:
    """Those that the text names, those in arXiv's ``anc/``, and the data files that they name.

    A folder or archive that was given as a whole also brings its other scripts, except shell scripts.
    Beside a main file may lie anything, so there a script must be named with its folder.
    """
    if not (whole_folder or _SUFFIX.search(text) or (project.home / _ANCILLARY).is_dir()):
        return {}
    paths = {path.relative_to(project.home).as_posix(): path for path in project.files()}
    scripts = [name for name in paths if system_of(name)]
    scripts = [it for it in scripts if whole_folder or it.startswith(_ANCILLARY) or _names_path(text, it)]
    names = [name for name in scripts if mentions(text, name)]
    others = [it for it in scripts if it not in names and (it.startswith(_ANCILLARY) or it[-3:] != ".sh")]
    # One more than is run, so that the report says that some were not.
    names += sorted(others, key=lambda name: name.count("/"))[: MOST_SCRIPTS + 1]
    found, room = {}, MOST_BYTES
    for name in names:  # It grows by the files that these name.
        found[_plain(name)] = body = _plain_text(paths[name], room)
        room -= len(body)
        folder = name[: name.rfind("/") + 1]
        beside = (it for it in paths if system_of(name) and it.startswith(folder) and it not in names)
        names += [it for it in beside if not it.endswith(_NO_DATA) and _reads(body, it.removeprefix(folder))]
    written = carried_files(text)
    return {name: body for name, body in found.items() if name not in written}


def _names_path(text: str, path: str) -> bool:
    return path in text.replace(r"\_", "_") and mentions(text, path)


def _reads(code: str, path: str) -> bool:
    module = re.escape(path.removesuffix(".py"))
    imported = path.endswith(".py") and re.search(rf"\b(?:import|from) +{module}\b", code)
    return bool(imported) or _names_path(code, path)


def _plain(name: str) -> str:
    """TeX and the gate take only plain names."""
    return name if is_plain(name) else "_" + re.sub(r"[^\w.+-]", "-", name, flags=re.ASCII)[-90:]


def _plain_text(path: Path, room: int) -> str:
    with suppress(InputError):
        text = LEFT_OUT if path.suffix in _NOTEBOOKS else read_text(path, max(room, 1))
        if r"\end{filecontents" not in text:
            return text
    return LEFT_OUT
