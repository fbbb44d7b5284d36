"""The answers that stand until a problem has a better one. It imports nothing slow."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from qedflow.core.journal.records import Phase
from qedflow.core.output.blank import blank_answer, blank_pdf, is_blank
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.results import Answer, Entry
from qedflow.core.problems.problem import Problem


def holds_work(path: Path) -> bool:
    """The file exists and is not one of our blanks."""
    try:
        return not is_blank(path)
    except FileNotFoundError:
        return False


def write_blanks(folder: OutputFolder, problems: Sequence[Problem], *, simulated: bool = False) -> None:
    """Never over an answer. A problem whose answer is there but unlisted gets its entry at its export."""
    listed = {entry.id: entry for entry in folder.read_results().problems}
    entries, files = [], folder.files
    for problem in problems:
        path, entry = folder.answer(problem.stem, problem.language), listed.get(problem.id)
        if entry is not None and path.exists() and (entry.simulated or not simulated):
            continue
        if not holds_work(path):
            # Not synced: a blank lost to a power cut is written again, and a thousand syncs are slow.
            blank = blank_answer(problem.id, problem.language, simulated=simulated)
            files.write(path, blank.encode(), durable=False)
            if not problem.in_lean:
                pdf = blank_pdf(problem.id, simulated=simulated)
                files.write(folder.pdf(problem.stem), pdf, durable=False)
        elif entry is not None:
            continue
        unverified = holds_work(path)
        entries.append(
            Entry(
                id=problem.id,
                file=path.name,
                state=Phase.PENDING,
                answer=Answer.DRAFT if unverified else Answer.BLANK,
                reason="Not started.",
                sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
                pages=None if unverified or problem.in_lean else 1,
                simulated=simulated,
            )
        )
    folder.update_results(entries)
