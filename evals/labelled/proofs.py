"""What every reader of labelled data returns."""

from qedflow.core.frozen import Frozen


class LabelledProof(Frozen):
    """``statement``, ``text`` and ``reference`` are all that a judge may see of it."""

    problem: str
    """Proofs of one problem share it. With ``system``, it is unique in a data set."""
    system: str
    statement: str
    text: str
    correct: bool | None
    """None when the source gives no clear label."""
    why_unlabelled: str = ""
    votes: tuple[bool, ...] = ()
    """Each referee's own pass or fail, where the source has them."""
    score: float | None = None
    """The referees' mean correctness, from -1 to 1, where they gave one."""
    admitted_partial: bool = False
    """Most referees gave it 0, for a blank or a sound partial. It is not ``correct``: it solves nothing."""
    reference: str = ""
    """A known solution."""
    source: str = ""
    """The file or row that it came from, relative to the data."""


class FalseStatement(Frozen):
    problem: str
    statement: str


class LabelledData(Frozen):
    name: str
    credit: str
    """Who labelled it."""
    proofs: tuple[LabelledProof, ...] = ()
    false_statements: tuple[FalseStatement, ...] = ()
    notes: tuple[str, ...] = ()
    """What was left out, and why."""
