"""Which class reads each kind of journal row. The table is fixed, so imports cannot change a reading."""

import json

from qedflow.core.context.documents import Context, FiguresUnseen
from qedflow.core.gate.checks import Check, Ruling
from qedflow.core.gate.citations import CitationList, PremiseUse, Recollections, SourceReading
from qedflow.core.gate.grades import Grading
from qedflow.core.gate.ledger import Adjudication, RepairCheck
from qedflow.core.gate.planting import Measurement, Planting
from qedflow.core.gate.scope import Claimed, Clauses
from qedflow.core.gate.scripts import Rerun
from qedflow.core.gate.sources import Fetched, Resolution
from qedflow.core.gate.terms import GateTerms
from qedflow.core.journal.outages import Outage
from qedflow.core.journal.records import (
    Attempt,
    AttemptStart,
    Decision,
    Opening,
    Record,
    Status,
    StepResult,
    ToolResult,
)
from qedflow.core.lean.formalising import (
    Formalisation,
    FormalisingStopped,
    Stated,
    StatementReading,
    Translation,
)
from qedflow.core.lean.statements import StatementCheck
from qedflow.core.search.breaker import Breaker
from qedflow.core.search.drafts import Draft, Written
from qedflow.core.search.notebook import DeadEnd
from qedflow.core.search.plans import LemmaOutcome, LemmaProof, Plan
from qedflow.core.search.population import Preference, Selection
from qedflow.core.steering.instructions import Instruction

_TYPES: tuple[type[Record], ...] = (
    *(Opening, Status, AttemptStart, Attempt, ToolResult, Decision, Outage, Instruction, StepResult),
    *(Written, Draft, Breaker, DeadEnd, Plan, LemmaProof, LemmaOutcome, Preference, Selection),
    *(GateTerms, Check, Clauses, Claimed, Adjudication, Ruling, Grading),
    *(RepairCheck, Planting, Measurement, Rerun),
    *(Stated, Translation, StatementReading, Formalisation, FormalisingStopped),
    *(CitationList, Resolution, Fetched, SourceReading, Recollections),
    *(Context, FiguresUnseen, PremiseUse),
    StatementCheck,
)
RECORD_TYPES = {record_type.row_kind: record_type for record_type in _TYPES}

FORMER_KINDS = {SourceReading.row_kind: Preference.row_kind}
"""The first release stored source readings under the kind of a tournament's comparisons."""


def true_kind(stored_kind: str, body: bytes) -> str:
    if stored_kind == Preference.row_kind and "answer" in json.loads(body):
        return SourceReading.row_kind
    return stored_kind


def read_record(stored_kind: str, body: bytes) -> Record | None:
    """A step of a later release or of a user's strategy is a plain step. Other unknown rows are None."""
    kind = true_kind(stored_kind, body)
    known = RECORD_TYPES.get(kind, StepResult if kind.startswith("step") else None)
    return known.model_validate_json(body) if known else None
