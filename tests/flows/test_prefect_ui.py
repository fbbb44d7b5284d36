"""What Prefect's UI is told, and what its forms are refused. tests/e2e does the same on a real server."""

import base64
from collections import defaultdict

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import Response
from written_run import MARKUP, START, Run

from qedflow.core.journal.records import Status, Stop
from qedflow.flows.prefect.flow_runs import shown_problem
from qedflow.flows.prefect.grouping import Grouping
from qedflow.flows.prefect.run_form import CheckedForms
from qedflow.reports.data.view import RunView
from qedflow.reports.text.cards import problem_card, run_card

SUBMIT = "/api/deployments/d/create_flow_run"
LOGIN = {"Authorization": f"Basic {base64.b64encode(b'secret').decode()}"}


async def submit(body, *answers, path=SUBMIT, headers=LOGIN):
    """Returns the reply, and the bodies that reached a server which gives these answers."""
    reached = []

    async def prefect(scope, receive, send):
        reached.append(await Request(scope, receive).json())
        await Response(status_code=answers[len(reached) - 1])(scope, receive, send)

    transport = httpx.ASGITransport(CheckedForms(prefect, "secret"))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        return await client.post(path, json=body, headers=headers), reached


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": "absent.json"}, "absent.json does not exist"),
        ({"input": " "}, "field input"),
        ({"input": "a\0b"}, "field input"),
        ({"config": "absent.toml"}, "field config"),
        ({"deadline": "24"}, "a number and a unit"),
        ({"strategy": "portfolo"}, "Did you mean portfolio?"),
        ({"preset": "smok"}, "smoke"),
    ],
)
async def test_a_form_that_would_fail_when_it_fires_is_refused_at_once(fields, named):
    form = {"parameters": {"input": __file__} | fields}
    for body, path in ((form, SUBMIT), ([form], "/api/deployments/d/schedules")):
        reply, reached = await submit(body, path=path)
        assert reply.status_code == 422 and named in reply.json()["detail"] and not reached


async def test_a_sound_form_is_sent_again_while_the_database_is_busy():
    form = {"parameters": {"input": "s3://bucket/p.json", "deadline": " 24h", "strategy": "", "only": None}}
    reply, reached = await submit(form, 503, 503, 201)
    assert reply.status_code == 201 and reached == [form] * 3


@pytest.mark.parametrize(("date", "status"), [(None, 422), ("2099-01-05T18:00:00Z", 201)])
async def test_later_needs_a_date(date, status):
    form = {"parameters": {"input": __file__}, "state": {"state_details": {"scheduled_time": date}}}
    reply, reached = await submit(form, 201, headers=LOGIN | {"X-Qedflow-Later": "1"})
    assert reply.status_code == status and bool(reached) == bool(date)


def test_a_days_steps_fold_into_a_few_bars_of_at_most_ten_each():
    keys = [f"c{n}-patch/{step}" for n in range(1, 1235) for step in ("solve", "review1", "breaker")]
    keys += [
        f"c{n}-patch/{step}" for n in range(1, 13) for step in ("vet1", "mend1/gate/scope", "gate/ruling")
    ]
    grouping, inside = Grouping(), defaultdict(dict)
    for key in [*keys, "partial-ab12/try1/write", "export"]:
        groups = grouping.place(key)
        for outer, inner in zip([None, *groups], groups, strict=False):
            inside[outer][inner] = None
    assert [grouping.label(group, outermost=True) for group in inside[None]] == [
        "attempt 1 (c1-patch): solve, review, circuit breaker",
        *(
            f"attempts {n}: solve, review, circuit breaker"
            for n in ("2-10", "11-100", "101-1000", "1001-1234")
        ),
        *(f"{name}: scope check, referees" for name in ("gate 1 (c1-patch)", "gates 2-10", "gates 11-12")),
        "branch 1 (partial-ab12): other work",
    ]
    assert max(map(len, inside.values())) == 10


async def test_a_stranger_does_not_learn_which_paths_exist():
    reply, _ = await submit({"parameters": {"input": "absent.json"}}, 401, headers={})
    assert reply.status_code == 401


def test_a_finished_problem_is_named_for_its_outcome(tmp_path):
    def name():
        view = RunView(run.folder)
        return shown_problem(Status(stop=Stop.EXHAUSTED), view.problems["p"].state, view.settings.run)[:2]

    run = Run(tmp_path)
    assert name() == ("COMPLETED", "Blank")
    run.at_gate("r1", "A proof.")
    assert name() == ("COMPLETED", "Proved")


def test_cards_group_the_steps_and_quote_text_only_in_fences(tmp_path):
    run = Run(tmp_path, settings={"endpoints": {"default": {"base_url": "http://127.0.0.1:9", "model": "m"}}})
    for number in range(30):
        run.draft(f"r{number}", f"Draft {number}.", finding="A gap.")
    run.add(Status(stop=Stop.ERROR, reason=f"```\n{MARKUP}"))
    view = RunView(run.folder)
    card = problem_card(view.problems["p"], view.settings, 60)
    assert card.summary.startswith("Failed · answer: blank · drafts 30")
    assert "| review | 30 | 2m 30s |" in card.markdown and "| solve | 0 |" in card.markdown
    assert "<script>" in card.markdown and "<script>" not in "".join(card.markdown.split("````")[::2])
    assert "| `p` | failed | blank | 30 |" in run_card(view, START, running=False).markdown
