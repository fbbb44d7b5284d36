"""A problem as a run knows it, and the file names for its id."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from qedflow.core.context.figures import Figure
from qedflow.core.frozen import Frozen

_SAFE = re.compile(r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,62}[A-Za-z0-9_-])?")
_OUTPUTS = frozenset({"results", "report", "progress", "state", "drafts", "token_usage"})
# Windows reserves these whatever the suffix, and output folders get copied to laptops.
_DEVICE = re.compile(r"(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)")


class Language(StrEnum):
    """What a problem is stated and answered in."""

    LATEX = "latex"
    LEAN = "lean"

    @property
    def suffix(self) -> str:
        return ".lean" if self is Language.LEAN else ".tex"


StoredLanguage = Annotated[Language, Field(exclude_if=lambda language: language is Language.LATEX)]
"""LaTeX goes unsaid, so that what earlier releases stored keeps its bytes and its hashes."""

Stem = Annotated[str, Field(pattern=r"^[^/]*$")]
"""Files are named after it, and a stored one may come from anyone, so it must not lead to another folder."""


class Problem(Frozen):
    id: str
    """The id exactly as the input gave it. It is text, never a path."""
    latex: str
    """The statement, with the files that it includes. Real statements are fragments that do not compile."""
    stem: Stem
    """A safe file name without its suffix, distinct within the run even where case is ignored."""
    figures: tuple[Figure, ...] = Field(default=(), exclude_if=lambda figures: not figures, repr=False)
    """They are part of the statement, so checkers see them too."""
    language: StoredLanguage = Language.LATEX
    """For Lean, ``latex`` holds a whole Lean file, in which one theorem has ``sorry``."""

    @property
    def in_lean(self) -> bool:
        return self.language is Language.LEAN


def stems_for(ids: Sequence[str]) -> list[str]:
    """A stem for each of some distinct ids. It depends on the other ids only where two would clash."""
    spellings = Counter(id_.lower() for id_ in ids if _is_safe(id_))
    stems = {id_: id_ for id_ in ids if _is_safe(id_) and (id_.islower() or spellings[id_.lower()] == 1)}
    taken = {stem.lower() for stem in stems.values()}
    for id_ in sorted(set(ids) - stems.keys()):
        letters = unicodedata.normalize("NFKD", id_[:200]).encode("ascii", "ignore").decode()
        slug = "-".join(re.findall(r"[A-Za-z0-9_]+", letters))[:40].rstrip("-") or "problem"
        digest = hashlib.sha256(id_.encode("utf-8", "surrogatepass"))
        while (stem := f"{slug}-{digest.hexdigest()[:8]}").lower() in taken:
            digest.update(b"+")
        stems[id_] = stem
        taken.add(stem.lower())
    return [stems[id_] for id_ in ids]


def _is_safe(id_: str) -> bool:
    lowered = id_.lower()
    return (
        bool(_SAFE.fullmatch(id_)) and ".." not in id_ and not (lowered in _OUTPUTS or _DEVICE.match(lowered))
    )
