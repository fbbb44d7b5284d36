"""``progress.json``: the heartbeat, with the endpoints' outages."""

from collections import Counter

from pydantic import JsonValue

from qedflow.core.frozen import Frozen
from qedflow.core.journal.records import Phase
from qedflow.reports.data.budgets import budget_uses
from qedflow.reports.data.results import current_result, outcomes_in_words
from qedflow.reports.data.spending import spending
from qedflow.reports.data.summary import AnyRun
from qedflow.reports.data.tokens import timestamp
from qedflow.reports.data.triage import triage
from qedflow.reports.data.view import RunView


class OutageRow(Frozen):
    endpoint: str
    address: str
    cause: str
    since: str
    recovered_at: str | None
    message: str


def outage_rows(view: AnyRun, *, over: bool) -> tuple[OutageRow, ...]:
    return tuple(
        OutageRow(
            **outage.model_dump(include={"endpoint", "address", "cause"}),
            since=timestamp(outage.since),
            recovered_at=timestamp(outage.at) if over else None,
            message=str(outage),
        )
        for outage in view.outages
        if outage.over == over
    )


def progress(view: RunView, now: float, *, running: bool, ui_url: str | None = None) -> dict[str, JsonValue]:
    states = Counter(problem.phase for problem in view.problems.values())
    accepted = sum(problem.state.accepted is not None for problem in view.problems.values())
    counts = ", ".join(f"{states[state]} {state}" for state in Phase if states[state])
    results = {
        problem.id: current_result(problem.state, view.settings.run) for problem in view.problems.values()
    }
    return {
        "timestamp": timestamp(now),
        "status": f"{counts}; {accepted} accepted{outcomes_in_words(it.outcome for it in results.values())}",
        "running": running,
        "started_at": timestamp(view.manifest.deadline.started_at),
        "deadline": timestamp(view.manifest.deadline.ends_at),
        "simulated": view.simulated,
        "ui": ui_url,
        "notes": list(view.manifest.notes),
        "spending": spending(view, now, running=running).model_dump(mode="json"),
        "budget": [use.model_dump(mode="json") for use in budget_uses(view)],
        "outages": [row.model_dump() for row in outage_rows(view, over=False)],
        "recoveries": [row.model_dump() for row in outage_rows(view, over=True)],
        "problems": [
            {
                "id": p.id,
                "state": p.phase.value,
                "rounds": p.state.rounds,
                "activity": p.activity,
                "outcome": results[p.id].outcome.value,
                "conditions": list(results[p.id].conditions),
                **triage(view, p).model_dump(mode="json"),
            }
            for p in view.problems.values()
        ],
    }
