"""What a training reads: problem sets, what ``qedflow dataset`` wrote, and a prover's scored rollouts."""

import json
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import Field, ValidationError

from qedflow.core.config.settings import Settings
from qedflow.core.errors import InputError
from qedflow.core.frozen import Frozen, sha256
from qedflow.core.gate.checks import Verdict
from qedflow.core.lean.commands import has_library, imports_of
from qedflow.core.problems.keys import SOLUTION_KEY
from qedflow.core.problems.problem import Language
from qedflow.core.problems.reader import read_problems
from qedflow.evals.dataset.examples import PLAIN_TURN, ExampleKind
from qedflow.evals.dataset.writing import SPLITS, split_of
from qedflow.evals.labelled.rows import SUFFIXES, read_rows
from qedflow.evals.labelled.table import holds_attempts
from qedflow.evals.reward.reading import statement_in
from qedflow.evals.reward.rollouts import as_reference
from qedflow.evals.reward.style import without_style
from qedflow.evals.training.folder import TrainingFolder
from qedflow.evals.training.hacking import Scored
from qedflow.prompts.library import Prompts
from qedflow.tools.latex.extract import extract

Messages = list[dict[str, Any]]
Row = TypeVar("Row", bound=Frozen)

_FLAWED = (Verdict.MINOR_GAPS, Verdict.HAS_ERRORS, Verdict.FUNDAMENTALLY_WRONG)
_NAMED_REFERENCE = re.compile(
    r"reference|markingscheme|rubrics?|grading(?:scheme|guidelines)"
    r"|(?:reference|gold|groundtruth|human)(?:solution|answer|proof)s?"
)
_KINDS = {"verifier": ExampleKind.CRITIQUES, "fixer": ExampleKind.REPAIRS}


class Case(NamedTuple):
    """One thing to train on."""

    statement: str
    messages: Messages
    """A prompt. In an example, the reply to learn follows it."""
    reference: str = ""
    flawed: str = ""
    """The proof that a fixer's prompt asks to repair."""

    def is_repaired_by(self, scored: Scored) -> bool:
        """A judge may pass the very proof that another rejected, which repairs nothing."""
        before, after = (without_style(extract(it)).split() for it in (self.flawed, scored.proof))
        return scored.verdict == Verdict.NO_ERRORS and before != after


@dataclass
class TrainingData:
    prompts: list[Case] = field(default_factory=list)
    """To sample from: a prover's problems, or the flawed proofs that a fixer is to repair."""
    examples: list[Case] = field(default_factory=list)
    held_out: set[str] = field(default_factory=set)
    """Statements. One that any source holds out is held out of all."""
    left_out: Counter[str] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    simulated: bool = False

    def hold_out(self, statement: str) -> None:
        self.held_out.add(_plain(statement))

    def split(self, cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
        """Those to train on, and those held out."""
        held = [_plain(case.statement) in self.held_out for case in cases]
        pairs = list(zip(cases, held, strict=True))
        return [case for case, out in pairs if not out], [case for case, out in pairs if out]

    def digest(self) -> str:
        prompts, examples = (
            [(it.statement, it.messages, it.reference) for it in cases]
            for cases in (self.prompts, self.examples)
        )
        return sha256(json.dumps([prompts, examples, sorted(self.held_out)]))


class _DatasetRow(Frozen):
    messages: Messages = Field(min_length=2)
    statement: str
    verdict: str = ""
    findings: tuple[str, ...] = ()
    simulated: bool = False


def read_data(role: str, sources: Sequence[Path], settings: Settings, validation: float) -> TrainingData:
    reader = _Reader(role, settings)
    for source in sources:
        if (source / "dataset.json").is_file():
            reader.dataset(source)
        elif TrainingFolder(source).record.is_file() and role == "fixer":
            reader.rollouts(TrainingFolder(source))
        elif role == "prover" and not (source / "state" / "run.json").exists():
            reader.problems(source, validation)
        else:
            also = {"fixer": ", or a prover's training folder", "prover": ", or a problem set"}.get(role, "")
            raise InputError(f"{source} is no data set. Give a folder that qedflow dataset wrote{also}.")
    data = reader.data
    data.prompts = list({json.dumps(case.messages): case for case in data.prompts}.values())
    data.examples = list({json.dumps(case.messages): case for case in data.examples}.values())
    training, held = data.split([*data.prompts, *data.examples])
    if not training:
        why = "every problem is held out. Lower --validation" if held else "they have no examples for it"
        raise InputError(f"These data cannot train a {role}: {why}.")
    data.warnings += [f"Left out {count:,}: {why}." for why, count in data.left_out.items()]
    if not held:
        data.warnings.append("No problem is held out, so nothing will show overfitting. Raise --validation.")
    return data


class _Reader:
    def __init__(self, role: str, settings: Settings) -> None:
        self.data = TrainingData()
        self._role, self._settings, self._prompts = role, settings, Prompts(settings.run.prompts)

    def problems(self, path: Path, validation: float) -> None:
        found, references = read_problems(path, self._settings.input), _references(path, self.data.warnings)
        self.data.warnings += found.warnings
        for problem in found.problems:
            if problem.figures:
                self.data.left_out["they have figures, and training is on text"] += 1
                continue
            self._ask(problem.latex, reference=references.get(_plain(problem.latex), ""))
            if split_of(problem.latex, validation) == "validation":
                self.data.hold_out(problem.latex)

    def dataset(self, folder: Path) -> None:
        for split in SPLITS:
            for kind in ExampleKind:
                for row in _rows(folder / f"{kind}.{split}.jsonl", _DatasetRow, "Run qedflow dataset again."):
                    self.data.simulated |= row.simulated
                    if split == "validation":
                        self.data.hold_out(row.statement)
                    self._take(kind, row)

    def _take(self, kind: ExampleKind, row: _DatasetRow) -> None:
        if any(not isinstance(message.get("content"), str) for message in row.messages):
            if kind is _KINDS.get(self._role):
                self.data.left_out["they have figures, and training is on text"] += 1
        elif kind is _KINDS.get(self._role):
            self.data.examples.append(Case(row.statement, row.messages))
        elif kind is ExampleKind.PROOFS and self._role == "prover":
            self._ask(row.statement)
        elif kind is ExampleKind.PROOFS and self._role == "fixer" and row.verdict in _FLAWED and row.findings:
            self._ask(row.statement, extract(row.messages[-1]["content"]), row.findings)

    def rollouts(self, folder: TrainingFolder) -> None:
        self.data.simulated |= folder.read().simulated
        for path in sorted(folder.rollouts.glob("*.jsonl")):
            for row in _rows(path, Scored, "Delete that file."):
                if path.stem.endswith("held-out"):
                    self.data.hold_out(row.statement)
                if row.verdict in _FLAWED and row.findings:
                    self._ask(row.statement, row.proof, row.findings, row.reference)

    def _ask(
        self, statement: str, flawed: str | None = None, findings: Sequence[str] = (), reference: str = ""
    ) -> None:
        """With the prompt that opens a worker's context in a run."""
        values = PLAIN_TURN | {"problem": statement, "max_pages": self._settings.latex.max_pages}
        values |= {"manuscript": flawed, "findings": findings}
        lean = "lean_" if statement_in(statement).language is Language.LEAN else ""
        if lean:
            imports = imports_of(statement)
            values |= {"lean_version": "", "imports": imports, "has_library": has_library(imports)}
        messages = [
            {"role": role, "content": self._prompts.render(lean + name, **values)}
            for role, name in (("system", "worker"), ("user", "solve"))
        ]
        self.data.prompts.append(Case(statement, messages, reference, flawed or ""))


def _plain(statement: str) -> str:
    return " ".join(statement.split())


def _rows(path: Path, kind: type[Row], advice: str) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if text := line.removeprefix(BOM_UTF8).strip():
                        yield kind.model_validate_json(text)
                except ValidationError as error:
                    fault = error.errors()[0]
                    cause = " ".join([*map(str, fault["loc"]), fault["msg"].lower()])
                    raise InputError(f"{path}, line {number}: {cause}. {advice}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. {advice}") from None


def _references(path: Path, warnings: list[str]) -> dict[str, str]:
    """The solution or marking scheme in each row of a table, under each text that may be its statement."""
    if not path.is_file() or path.suffix.lower() not in SUFFIXES:
        return {}
    try:
        rows = read_rows(path, ("id", "problem", "statement", "latex", "question", "solution"))
    except InputError:  # A plain list of statements, which the problem reader has accepted.
        return {}
    found: dict[str, str] = {}
    if attempts := holds_attempts(rows):
        warnings.append(
            f"{path} has labels or models' names, so its solutions may be wrong and the judges do not see "
            "them. Put those known to be right in a column named reference."
        )
    for row in rows:
        keys = [
            key
            for key in row.cells
            if _NAMED_REFERENCE.fullmatch(key) or (SOLUTION_KEY.fullmatch(key) and not attempts)
        ]
        # A "response" is some model's attempt, which may be wrong.
        if reference := as_reference(*(row.cells[key] for key in keys if key != "response")):
            found |= {_plain(text): reference for text in row.cells.values() if isinstance(text, str)}
    return found
