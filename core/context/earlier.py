"""The context that a new journal takes over from another.

Nothing that was proved there is granted here. An acceptance can be withdrawn later, and a manuscript must
stand alone, so the workers get the proof and write out what they use of it.
"""

from collections.abc import Iterable, Iterator

from qedflow.core.context.documents import Context, Document, Kind, Origin, Rows
from qedflow.core.frozen import sha256
from qedflow.core.journal.database import Journal
from qedflow.core.journal.problem_state import ProblemState


def for_new_problem(state: ProblemState, journal: Journal, now: float) -> Rows:
    """What the user gave for the whole run, as any problem's journal has it."""
    user = state.context.of(Origin.USER)
    documents = tuple(it for it in user.documents if it.problem is None)
    premises = tuple(it for it in user.premises if it.problem is None)
    return _rows(journal, Context(at=now, documents=documents, premises=premises))


def for_follow_up(state: ProblemState, journal: Journal, now: float) -> Rows:
    """The run's context, and that problem's notes, proof, checked lemmas and dead ends."""
    assert state.opening is not None
    own = [it for it in state.context.of(Origin.USER).documents if it.problem is not None]
    rows = _earlier(state, journal, now, f"earlier/{state.opening.problem.stem}", own, replaced=False)
    shared = for_new_problem(state, journal, now)
    return Rows(shared.records + rows.records, shared.texts + rows.texts)


def for_replacement(state: ProblemState, journal: Journal, now: float) -> Rows:
    """The problem's own context, and the work on its old statement as unverified."""
    assert state.opening is not None
    folder = f"old-statement-{sha256(state.opening.problem.latex)[:6]}"
    rows = _earlier(state, journal, now, folder, (), replaced=True)
    own = _rows(journal, state.context.of(Origin.USER).model_copy(update={"at": now}))
    return Rows(own.records + rows.records, own.texts + rows.texts)


def _rows(journal: Journal, context: Context) -> Rows:
    records = [context] if context.documents or context.premises else []
    return Rows(records, [journal.text(document.text) for document in context.documents])


def _earlier(
    state: ProblemState, journal: Journal, now: float, folder: str, kept: Iterable[Document], replaced: bool
) -> Rows:
    older = (*state.context.of(Origin.EARLIER).documents, *kept)
    documents, texts = {}, [journal.text(document.text) for document in older]
    caution = " It is for a statement that has since been corrected, and proves nothing here." * replaced
    for name, about, text in _work(state, journal, replaced):
        texts.append(text)
        documents[f"{folder}/{name}"] = Document(
            name=f"{folder}/{name}",
            kind=Kind.EARLIER,
            text=sha256(text),
            characters=len(text),
            about=about + caution,
        )
    everything = (*documents.values(), *(it for it in older if it.name not in documents))
    return Rows([Context(at=now, origin=Origin.EARLIER, documents=everything)], texts)


def _work(state: ProblemState, journal: Journal, replaced: bool) -> Iterator[tuple[str, str, str]]:
    """Each text, after its name and what it is."""
    assert state.opening is not None
    about = "The old statement." if replaced else "The problem that this one follows."
    suffix = state.opening.problem.language.suffix
    yield f"problem{suffix}", about, state.opening.problem.latex
    if passed := state.accepted or state.partial:
        conditions = " ".join(state.rulings[passed.sha256].conditions)
        about = f"Its answer, which had passed the checks ({state.outcome_of(passed)}). {conditions}"
        yield f"proof{suffix}", about.strip(), journal.text(passed.sha256)
    if state.accepted is None and (draft := state.best_draft) and draft is not passed:
        yield f"draft{suffix}", "Its best draft, which was not accepted.", journal.text(draft.sha256)
        if findings := state.open_findings(draft):
            yield "objections.txt", "What stands against that draft.", "\n\n".join(map(str, findings))
    lemmas = [
        it.source or f"Lemma. {it.lemma.statement}\n\nProof. {journal.text(it.proof)}"
        for it in state.notebook.lemmas.values()
        if it.proof is not None
    ]
    if lemmas:
        yield (
            f"lemmas{suffix}",
            "Its lemmas that passed review. Each may use those before it.",
            "\n\n".join(lemmas),
        )
    if state.notebook.dead_ends:
        yield "dead-ends.txt", "Approaches to it that failed.", "\n\n".join(state.notebook.dead_ends)
