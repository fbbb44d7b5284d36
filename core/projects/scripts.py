"""The scripts that come with a paper, so that a review can run them."""

from contextlib import suppress
from pathlib import Path

from qedflow.core.errors import InputError
from qedflow.core.gate.scripts import LEFT_OUT, carried_files, is_plain, mentions, system_of
from qedflow.core.projects.folder import Project
from qedflow.core.text import read_text

MOST_BYTES = 200_000
"""Of scripts and data together, since every checker reads them."""
_ANCILLARY = "anc/"


def find_scripts(project: Project, text: str, *, whole_folder: bool) -> dict[str, str]:
    """Those that the text names, those in arXiv's ``anc/``, and the data files that they name.

    Only a folder or archive that was given as a whole has its other scripts read, but for shell scripts.
    """
    paths = {path.relative_to(project.home).as_posix(): path for path in project.files()}
    scripts = [name for name in paths if system_of(name)]
    names = [name for name in scripts if mentions(text, name)]
    names += [
        name
        for name in scripts
        if name not in names and (name.startswith(_ANCILLARY) or (whole_folder and not name.endswith(".sh")))
    ]
    found, room = {}, MOST_BYTES
    for name in names:  # It grows by the files that these name.
        if not is_plain(name):
            raise InputError(
                f"{project.shown(paths[name])} cannot be run under that name. "
                "Rename it and its folders, using only letters, digits, hyphens and underscores."
            )
        found[name] = body = _plain_text(paths[name], room)
        room -= len(body)
        folder = name[: name.rfind("/") + 1]
        names += [
            other
            for other in (paths if system_of(name) else ())
            if other not in names and other.startswith(folder) and _is_data(other) and mentions(body, other)
        ]
    written = carried_files(text)
    return {name: body for name, body in found.items() if name not in written}


def _is_data(name: str) -> bool:
    return is_plain(name) and not name.endswith((".tex", ".pdf", ".png", ".jpg", ".eps"))


def _plain_text(path: Path, room: int) -> str:
    with suppress(InputError):
        if r"\end{filecontents" not in (text := read_text(path, max(room, 1))):
            return text
    return LEFT_OUT
