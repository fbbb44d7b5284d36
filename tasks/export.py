"""Export: make a problem's files say what its journal says. It needs no model and no server."""

import asyncio
import logging
from dataclasses import dataclass, field

from qedflow.core.config.sections import RunSettings
from qedflow.core.errors import ConfigError, DiskFullError, FolderBusyError
from qedflow.core.frozen import sha256
from qedflow.core.gate.findings import Typeset
from qedflow.core.gate.outcomes import ProblemOutcome
from qedflow.core.gate.scripts import shipped_files
from qedflow.core.journal.problem_state import ProblemState
from qedflow.core.journal.records import StepResult
from qedflow.core.output.blank import blank_answer, blank_pdf
from qedflow.core.output.folder import SCRIPTS
from qedflow.core.output.results import Answer, Entry, explain, shipping_order
from qedflow.core.ports import Compiler, Store
from qedflow.core.problems.problem import Problem
from qedflow.core.search.drafts import Draft
from qedflow.reports.data.formalising import formal_entries, lean_files, lean_lines, undecided_counterexample
from qedflow.reports.data.results import HUMAN_INPUT, Result, condition_lines
from qedflow.reports.text.steps import step_line
from qedflow.tools.latex.notice import with_notice

log = logging.getLogger(__name__)

INCOMPLETE = "Incomplete: this draft did not pass its checks, and may contain errors."
HELPED = "A person contributed during the run."


class Exported(StepResult):
    """Shown in the graph and never journaled, since an export is always made anew."""

    row_kind = "step:export"

    entry: Entry

    def headline(self) -> str:
        entry = self.entry
        word = Result(entry.answer, entry.outcome).word
        said = (f"{word}: {entry.reason}", *condition_lines(entry.conditions))
        return " ".join((*said, *[HUMAN_INPUT] * entry.human_input))


@dataclass
class Exporter:
    problem: Problem
    state: ProblemState
    store: Store
    compiler: Compiler
    run: RunSettings
    simulated: bool
    _one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)
    _unshippable: set[str] = field(default_factory=set)

    async def publish(self, seconds: float | None = None) -> Entry:
        """``seconds`` bounds each compile. Accepted bytes ship even if there is no time for their PDF."""
        async with self._one_at_a_time:
            shipped = self.store.shipped(self.problem.id)
            for answer, draft in shipping_order(self.state, self.run):
                tex = self.store.journal.text(draft.sha256)
                if draft.in_lean:
                    return self._keep_shipped(
                        answer, f"-- {INCOMPLETE}\n" * (answer is Answer.DRAFT) + tex, shipped
                    )
                tex = with_notice(tex, INCOMPLETE) if answer is Answer.DRAFT else tex
                if shipped and (shipped.sha256, shipped.human_input) == (sha256(tex), self.state.human_input):
                    return self._describe(answer, tex, shipped.pages)
                if answer is not Answer.DRAFT:
                    typeset = await self._render(self._with_help(self._with_conditions(tex, draft)), seconds)
                    return self._ship(answer, tex, draft.pages, typeset.pdf if typeset else None)
                if draft.sha256 not in self._unshippable and (
                    typeset := await self._render(self._with_help(tex), seconds)
                ):
                    if typeset.shippable:
                        return self._ship(answer, tex, typeset.pages, typeset.pdf)
                    self._unshippable.add(draft.sha256)
            simulated = self.simulated or self.state.simulated
            tex = blank_answer(self.problem.id, self.problem.language, simulated=simulated)
            if self.problem.in_lean:
                return self._keep_shipped(Answer.BLANK, tex, shipped)
            if shipped is not None and shipped.sha256 == sha256(tex):
                return self._describe(Answer.BLANK, tex, 1)
            return self._ship(Answer.BLANK, tex, 1, blank_pdf(self.problem.id, simulated=simulated))

    async def publish_if_possible(self) -> None:
        """After each step. Work goes on if this fails, since the next export makes up for it."""
        try:
            await self.publish()
        except (DiskFullError, FolderBusyError) as error:
            log.warning("The export has to wait: %s", error)

    def _with_conditions(self, tex: str, draft: Draft) -> str:
        """For the PDF's margin alone. The source ships exactly as it was checked."""
        conditions = self.state.rulings[draft.sha256].conditions
        label = "Conditional result. " * (draft is self.state.conditional)
        return with_notice(tex, label + " ".join(conditions)) if conditions else tex

    def _with_help(self, tex: str) -> str:
        return with_notice(tex, HELPED) if self.state.human_input else tex

    async def _render(self, tex: str, seconds: float | None) -> Typeset | None:
        try:
            async with asyncio.timeout(seconds):
                return await self.compiler.render(tex)
        except (TimeoutError, ConfigError, DiskFullError) as error:
            log.warning("No PDF could be made for %s: %r", self.problem.stem, error)
            return None

    def _keep_shipped(self, answer: Answer, source: str, shipped: Entry | None) -> Entry:
        """A Lean file, which has no pages and no PDF."""
        if shipped is not None and shipped.sha256 == sha256(source):
            return self._describe(answer, source, None)
        return self._ship(answer, source, None, None)

    def _ship(self, answer: Answer, tex: str, pages: int | None, pdf: bytes | None) -> Entry:
        self.store.ship(self._entry(answer, tex, pages), tex, pdf)
        return self._describe(answer, tex, pages)

    def _describe(self, answer: Answer, tex: str, pages: int | None) -> Entry:
        best = self.state.best_draft
        kept = (
            self.store.keep_draft(self.store.journal.text(best.sha256), self._notes(best)) if best else None
        )
        partial = None if answer is Answer.PARTIAL else self.state.partial
        aside = self.store.keep_partial(self.store.journal.text(partial.sha256) if partial else None)
        if self.state.formalising.results:
            self.store.keep_formalisation(lean_files(self.state))
        entry = self._entry(answer, tex, pages).model_copy(
            update={"best_draft": kept, "partial_result": aside}
        )
        self.store.describe(entry)
        return entry

    def _entry(self, answer: Answer, tex: str, pages: int | None) -> Entry:
        ruling = self.state.rulings.get(sha256(tex))
        told = {"checked_by", "own_family_only", "unchecked_citations", "conditions", "unchecked", "lean"}
        passed = answer in (Answer.ACCEPTED, Answer.PARTIAL)
        said = ruling.model_dump(include=told) if ruling else {}
        unseen = (record.notice for record in self.state.context.unseen.values())
        scripts = {} if self.problem.in_lean else shipped_files(tex)
        if answer is Answer.ACCEPTED and self.state.formalising.results:
            said["lean"] = self.state.formalising.status(sha256(tex))
            said["formalisations"] = formal_entries(self.state, self.problem.stem)
        return Entry(
            **said
            | {"unchecked": (*said.get("unchecked", ()), *unseen, *undecided_counterexample(self.state))},
            id=self.problem.id,
            file=self.problem.stem + self.problem.language.suffix,
            scripts=tuple(f"{self.problem.stem}{SCRIPTS}/{name}" for name in scripts),
            state=self.state.phase,
            answer=answer,
            outcome=self.state.outcome_of(self.state.drafts[sha256(tex)]) if passed else ProblemOutcome.NONE,
            reason=" ".join((explain(self.state, answer), *lean_lines(self.state))),
            sha256=sha256(tex),
            pages=pages,
            human_input=self.state.human_input,
            simulated=self.simulated or self.state.simulated,
        )

    def _notes(self, draft: Draft) -> str:
        ruling = self.state.rulings.get(draft.sha256)
        checks = self.state.checks.get(draft.sha256, ())
        findings = self.state.open_findings(draft)
        stands = ruling is not None and ruling.accepted and not self.state.ledger.tainted(draft.sha256)
        dispositions = self.state.ledger.dispositions(draft.sha256)
        parts = [
            f"The best draft for {self.problem.id}, from {draft.key}. SHA-256 {draft.sha256}.",
            "This run was simulated." if self.state.simulated else "",
            HUMAN_INPUT if self.state.human_input else "",
            f"Outcome: {self.state.outcome_of(draft) if stands else ProblemOutcome.NONE}.",
            *condition_lines(ruling.conditions if ruling and stands else ()),
            ruling.reason if ruling else "Not accepted." if checks else "Not accepted, and not reviewed.",
            *(ruling.unchecked if ruling else ()),
            "\n".join(map(step_line, checks)),
            "Objections and comments that still stand:" if findings else "No objection stands.",
            *(
                f"{it}\nStatus: {dispositions[it.id][1].in_words}." if it.id in dispositions else str(it)
                for it in findings
            ),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"
