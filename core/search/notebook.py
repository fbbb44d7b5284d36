"""What a fresh attempt should know of earlier ones: short, and read off the journal."""

from dataclasses import dataclass, field

from qedflow.core.gate.checks import Check
from qedflow.core.gate.citations import CitationStatus
from qedflow.core.journal.records import Record, StepResult, ToolResult
from qedflow.core.search.drafts import Draft
from qedflow.core.search.plans import LemmaOutcome, LemmaState

_ENTRIES = 8
_CHARACTERS = 700


class DeadEnd(StepResult):
    """An approach whose circuit breaker tripped."""

    row_kind = "step:dead-end"

    approach: str
    obstacle: str

    def headline(self) -> str:
        return "gave up an approach"


@dataclass
class Notebook:
    lemmas: dict[str, LemmaOutcome] = field(default_factory=dict)
    """The checked ones, by id, each after its premises."""
    dead_ends: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    proved: dict[str, None] = field(default_factory=dict)
    """Lean theorems that compiled in some draft, as their source, the latest last."""

    def note(self, record: Record) -> None:
        match record:
            case LemmaOutcome(state=LemmaState.CHECKED):
                self.lemmas.setdefault(record.lemma.id, record)
                self.proved |= {record.source: None} if record.source else {}
            case LemmaOutcome():
                what = "False" if record.state is LemmaState.FALSE else "Resisted proof"
                self.dead_ends.append(f"{what}: {_short(record.lemma.statement)} {_short(record.note)}")
            case Draft():
                for source in record.proved:
                    self.proved.pop(source, None)
                    self.proved[source] = None
            case DeadEnd():
                self.dead_ends.append(f"{_short(record.approach)} It failed here: {_short(record.obstacle)}")
            case ToolResult(paper=str(paper)):
                self.sources.setdefault(paper, f"{_short(paper)} can be read.")
            case Check():
                for cited in record.citations:
                    if cited.statement and (cited.status is CitationStatus.VERIFIED or cited.status.adverse):
                        line = (
                            f"{cited.label} ({cited.paper or 'no id'}) is {cited.status}: {cited.statement}"
                        )
                        self.sources[cited.label] = _short(line)

    def pages(self) -> dict[str, list[str]]:
        """The latest entries under each heading that has any. A lemma's statement is never cut."""
        lemmas = [f"{it.lemma.statement} Idea: {_short(it.note)}" for it in self.lemmas.values()]
        pages = {"lemmas": lemmas, "dead_ends": self.dead_ends, "sources": list(self.sources.values())}
        latest = {heading: entries[-_ENTRIES:] for heading, entries in pages.items() if entries}
        return latest | ({"proved": list(self.proved)[-2 * _ENTRIES :]} if self.proved else {})


def _short(text: str) -> str:
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]} [...]"
