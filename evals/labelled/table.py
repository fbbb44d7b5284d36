"""The user's own table, one proof a row. ``docs/formats.md`` lists the columns."""

import hashlib
import re
from collections.abc import Iterator, Sequence

from qedflow.core.errors import InputError
from qedflow.core.problems.backslashes import restore_commands
from qedflow.core.problems.entries import quote
from qedflow.evals.labelled.proofs import PASSING_SCORE, LabelledData, LabelledProof, majority, numbered
from qedflow.evals.labelled.rows import TableRow

# In order of preference.
_STATEMENT = ("statement", "problemstatement", "problemtext", "question", "theorem", "latex", "problem")
_PROOF = ("proof", "manuscript", "prooftext", "text", "submission", "response", "solution", "answer")
_LABEL = ("humanlabel", "correct", "label", "iscorrect", "groundtruth", "verdict", "valid", "pass", "grade")
_VOTES = ("votes",)
_SCORE = ("score", "correctness")
_ID = ("problemid", "questionid")
_SYSTEM = ("system", "model", "modelid", "author")
_REFERENCE = ("reference", "referencesolution", "groundtruthsolution", "humansolution")
COLUMNS = (*_STATEMENT, *_PROOF, *_LABEL, *_VOTES, *_SCORE, *_ID, *_SYSTEM, *_REFERENCE)

_PASS = re.compile(r"true|t|yes|y|1([.,]0+)?|correct|pass(ed)?|accept(ed)?|valid|sound|right|ok|wahr|vrai|✓")
_FAIL = re.compile(
    r"false|f|no|n|0([.,]0+)?|-1|incorrect|fail(ed)?|reject(ed)?|invalid|flawed|wrong|falsch|faux|✗"
)
_NOTHING = re.compile(r"|-+|[–—?]|#?n/?a|nan|none|null|unknown|unclear|unsure|unlabell?ed|tbd")


def missing_column(rows: Sequence[TableRow]) -> str | None:
    present = {column for row in rows for column in row.cells}
    needed = {"statement": _STATEMENT, "proof": _PROOF, "correct": (*_LABEL, *_VOTES, *_SCORE)}
    return next((name for name, columns in needed.items() if present.isdisjoint(columns)), None)


def holds_attempts(rows: Sequence[TableRow]) -> bool:
    """Whether its proofs come with grades or a model's name, so that some may be wrong."""
    present = {column for row in rows for column in row.cells}
    marks = (*_LABEL, *_VOTES, *_SCORE, "grading", "model", "modelid", "isadversarial")
    return not present.isdisjoint(_PROOF) and not present.isdisjoint(marks)


def read_table(name: str, rows: Sequence[TableRow]) -> LabelledData:
    first_with: dict[str, LabelledProof] = {}
    proofs = [_proof(row) for row in rows]
    for proof in proofs:
        first = first_with.setdefault(proof.problem, proof)
        if first.statement.split() != proof.statement.split():
            raise InputError(
                f"{proof.source}: problem {quote(proof.problem)} has another statement in {first.source}. "
                "Give each problem an id of its own."
            )
    return LabelledData(
        name=name, credit=f"the authors of {name}", proofs=numbered(proofs), notes=tuple(_choices(rows[0]))
    )


def _choices(row: TableRow) -> Iterator[str]:
    """The other column may be the one that the user meant, so the choice is never silent."""
    for what, columns in (("proof", _PROOF), ("label", _LABEL)):
        present = [quote(column) for column in columns if column in row.cells]
        if len(present) > 1:
            yield f"The {what} is read from the column {present[0]}, not from {' or '.join(present[1:])}."


def read_label(value: object, place: str) -> bool | None:
    word = "" if value is None else str(value).strip().lower().replace("−", "-").rstrip(".")
    if _NOTHING.fullmatch(word):
        return None
    if _PASS.fullmatch(word) or _FAIL.fullmatch(word):
        return bool(_PASS.fullmatch(word))
    raise InputError(
        f"{place}: {quote(str(value))} is not a label. Write correct or incorrect (or true or false, "
        "yes or no, 1 or 0), or leave it empty."
    )


def read_votes(value: object, place: str) -> tuple[bool, ...]:
    words = value if isinstance(value, list) else re.findall(r"[^\s,;|\[\]\"']+", str(value or ""))
    return tuple(vote for word in words if (vote := read_label(word, place)) is not None)


def _proof(row: TableRow) -> LabelledProof:
    statement, text = _latex(row, _STATEMENT), _latex(row, _PROOF)
    if not statement:
        raise InputError(f"{row.place}: the statement is empty. Repeat it in each of the problem's rows.")
    if re.fullmatch(r"[\w./-]*[\d_][\w./-]*", statement):
        raise InputError(
            f"{row.place}: {quote(statement)} is an id or a file's name. Put the text under 'statement'."
        )
    if re.fullmatch(r"\S+\.(?:tex|md|txt|pdf)", text):
        raise InputError(f"{row.place}: {quote(text)} is a file's name. Put its text under 'proof'.")
    votes = read_votes(row.get(*_VOTES), row.place)
    correct, why, score = read_label(row.get(*_LABEL), row.place), "", None
    # Beside a label, "score" may be on any scale.
    if not row.cells.keys() & {*_LABEL, *_VOTES}:
        score = _score(row)
        correct = None if score is None else score >= PASSING_SCORE
    if correct is None:
        correct, why = majority(votes) if votes else (None, "the row has no label")
    if not text:
        correct, why = None, "the row has no proof"
    return LabelledProof(
        problem=_problem(row, statement),
        system=row.text(*_SYSTEM) or "proof",
        statement=statement,
        text=text,
        correct=correct,
        why_unlabelled=why,
        votes=votes,
        score=score,
        reference=_latex(row, _REFERENCE),
        source=row.place,
    )


def _latex(row: TableRow, columns: Sequence[str]) -> str:
    return restore_commands(row.text(*columns))[0]


def _problem(row: TableRow, statement: str) -> str:
    """A bare "id" is not used: it usually numbers the rows, and would split one problem's proofs."""
    names_it = row.cells.keys() & set(_STATEMENT) - {"problem"}
    given = row.text(*_ID) or (row.text("problem") if names_it else "")
    return given or hashlib.sha256(" ".join(statement.split()).encode()).hexdigest()[:10]


def _score(row: TableRow) -> float | None:
    text = row.text(*_SCORE)
    if _NOTHING.fullmatch(text.lower()):
        return None
    number = text.replace(",", ".").replace("−", "-")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", number) or abs(float(number)) > 1:
        raise InputError(
            f"{row.place}: the score {quote(text)} is not a number from -1 to 1. "
            "For another scale, add a column 'correct'."
        )
    return float(number)
