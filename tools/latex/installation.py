"""Where TeX is, and whether it has what qedflow needs."""

import functools
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from qedflow.core.errors import ConfigError
from qedflow.core.projects.folder import kpsewhich
from qedflow.tools.latex.font_map import FONT_MAP

INSTALL = (
    "sudo apt-get install --no-install-recommends texlive-latex-extra texlive-fonts-recommended "
    "texlive-science lmodern cm-super texlive-fonts-extra texlive-bibtex-extra texlive-publishers tex-gyre"
)
_ADVICE = f"On Debian or Ubuntu, run: {INSTALL}. On macOS, run: brew install --cask mactex-no-gui"
# Without cm-super's outlines even a bullet needs a font to be generated, which the sandbox forbids.
_NEEDED = ("article.cls", "geometry.sty", "amsmath.sty", "amssymb.sty", "amsthm.sty", "mathtools.sty")
_FONTS = ("sfrm1095.pfb",)


@dataclass(frozen=True)
class Installation:
    pdflatex: Path
    trees: tuple[Path, ...]
    """TeX's own folders, which a document may read."""
    font_map: Path | None


def find_tex() -> Installation:
    pdflatex = shutil.which("pdflatex")
    if pdflatex is None:
        raise ConfigError(f"pdflatex is not on the PATH, and every answer must be compiled. {_ADVICE}")
    return _inspect(Path(pdflatex).absolute())


@functools.cache
def _inspect(pdflatex: Path) -> Installation:
    beside = (pdflatex.with_name("kpsewhich"), pdflatex.resolve().with_name("kpsewhich"))
    program = next((path for path in beside if path.exists()), "kpsewhich")
    try:
        lines = kpsewhich("-expand-path=$TEXMF:$TEXMFCNF", *_NEEDED, *_FONTS, FONT_MAP, program=program)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"The TeX at {pdflatex} has no working kpsewhich ({error}). {_ADVICE}") from error
    found = {Path(line).name: Path(line) for line in lines}
    if missing := [name for name in (*_NEEDED, *_FONTS) if name not in found]:
        raise ConfigError(f"The TeX at {pdflatex} lacks {', '.join(missing)}. {_ADVICE}")
    folders = [Path(folder) for folder in lines[0].split(os.pathsep) if folder]
    # The search path for texmf.cnf can hold wide folders such as /usr, so only the file counts there.
    trees = [
        folder if "texmf" in folder.name or (folder / "ls-R").exists() else folder / "texmf.cnf"
        for folder in folders
    ]
    trees += [folder / "ls-R" for folder in folders]  # Debian links these to another folder.
    existing = tuple(dict.fromkeys(tree.resolve() for tree in trees if tree.exists()))
    return Installation(pdflatex, existing, found.get(FONT_MAP))
