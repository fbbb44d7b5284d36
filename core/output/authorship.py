"""Who wrote a file of a run that has no record of it, as far as its bytes can tell."""

import hashlib
import re
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from qedflow.core.errors import InputError, JournalError
from qedflow.core.journal.database import Journal
from qedflow.core.lean.formalising import FILE_NAMES
from qedflow.core.output.blank import blank_answer, blank_pdf
from qedflow.core.output.own_files import Author
from qedflow.core.problems.problem import Language

if TYPE_CHECKING:
    from qedflow.core.output.folder import OutputFolder

_FORMS = {
    "results.json": rb'\{\n "format": \d+,\n "simulated": \w+,\n "problems": \[.*\]\n\}\n',
    "progress.json": rb'\{\n "(?=.*"deadline": )(?=.*"running": ).*\n\}\n',
    "token_usage.jsonl": rb'(\{(?=[^\n]*"task": )(?=[^\n]*"first_token_seconds": )[^\n]*\}\n)+',
    "report.html": rb"(?i)<!doctype html>(?=.*Content-Security-Policy)(?=.*qedflow).*</html>\s*",
}
_FINDINGS = (
    rb"The best draft for .*\n\n((No objection stands|No findings are open)\.\n"
    rb"|(Objections and comments that still stand|Open findings):\n.*)"
)
"""In today's words, or the first release's."""


class Authorship:
    def __init__(self, run: "OutputFolder") -> None:
        self._run = run

    def __call__(self, path: Path, data: bytes) -> Author:
        stem, _, name = path.stem.rpartition(".")
        if path.suffix == ".lean" and name in FILE_NAMES and self._is_our_tex(stem, data):
            return Author.QEDFLOW
        if path.suffix in (".tex", ".lean"):
            return Author.QEDFLOW if self._is_our_tex(path.stem, data) else Author.OTHER
        if path.suffix == ".pdf":
            return Author.QEDFLOW if self._is_our_pdf(path, data) else Author.OTHER
        form = _FINDINGS if path.name.endswith(".findings.txt") else _FORMS.get(path.name)
        return Author.UNSURE if form and re.fullmatch(form, data, re.DOTALL) else Author.OTHER

    @cached_property
    def _ids(self) -> dict[str, str]:
        ids = {Path(entry.file).stem: entry.id for entry in self._run.read_results().problems}
        with suppress(InputError):
            ids |= {listed.stem: listed.id for listed in self._run.read_manifest().problems}
        return ids

    def _is_our_tex(self, stem: str, data: bytes) -> bool:
        name, digest = self._ids.get(stem, stem), hashlib.sha256(data).hexdigest()
        if data in (blank_answer(name, it, simulated=s).encode() for it in Language for s in (False, True)):
            return True
        with suppress(JournalError), closing(Journal.open(self._run.journal(stem))) as journal:
            journal.text(digest)
            return True
        # A draft ships with a notice. An entry without pages lists a file that was only found there.
        entry = self._run.read_results().entry(name)
        return entry is not None and entry.sha256 == digest and entry.pages is not None

    def _is_our_pdf(self, path: Path, data: bytes) -> bool:
        name, tex = self._ids.get(path.stem, path.stem), path.with_suffix(".tex")
        if data in (blank_pdf(name), blank_pdf(name, simulated=True)):
            return True
        # Ours are reproducible. Another compile has dates, and a PDF editor adds them or a second trailer.
        untouched = (
            b"/Producer (pdfTeX" in data
            and data.endswith(b"%%EOF\n")
            and data.count(b"startxref") == 1
            and not re.search(rb"/(CreationDate|ModDate) ?\(|/ID ?\[", data)
        )
        return untouched and tex.is_file() and self._is_our_tex(path.stem, tex.read_bytes())
