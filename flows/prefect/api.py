"""The few calls to Prefect's REST API that a supervisor needs.

Importing Prefect costs seconds and 80 MB, and its client retries for minutes. These calls are bounded.
"""

import base64
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

import httpx

from qedflow.core.clock import Clock, SystemClock
from qedflow.core.durations import read_retry_after
from qedflow.core.errors import QedflowError
from qedflow.core.journal.records import Status, Stop

log = logging.getLogger(__name__)

PROBLEM_FLOW = "qedflow-problem"
BENCHMARK_FLOW = "qedflow-benchmark"
POOL_FLOW = "qedflow-pool-problem"
FINAL_STATES = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
UNFINISHED = {
    "state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING", "PAUSED", "CRASHED", "CANCELLING"]}}
}
EMBEDDED_DEPLOYMENT = "local"
EMBEDDED_NAMES = {BENCHMARK_FLOW: "start-a-run", PROBLEM_FLOW: "retry-only"}
"""What the UI calls its two deployments. An older database keeps "local", and so its schedules."""
_PAGE = 200
BUSY_WAITS = (0.1, 0.2, 0.4, 0.8, 1.5, 2.0, 2.0)


class PrefectUnavailableError(QedflowError):
    """The Prefect server did not answer, or refused."""


class PrefectRateLimitError(PrefectUnavailableError):
    """The server is up, and has asked for a longer pause than one request waits."""


class Shown(NamedTuple):
    """A state in Prefect's terms."""

    type: str
    name: str
    message: str = ""


RESTARTED = Shown("SCHEDULED", "AwaitingRetry", "Resumed when qedflow serve started.")
"""Unlike a Retry, it overrules no Cancel."""
STARTING = Shown("PENDING", "Starting")
"""The supervisor has given it a process, so no runner takes it."""
RUNNING = Shown("RUNNING", "Running")
PAUSING = Shown("PAUSED", "Pausing", "Calls in flight are finishing, and no new one starts.")
PAUSED = Shown("PAUSED", "Paused", "It spends nothing until you choose Resume. The deadline does not move.")
"""It has no process, so Resume asks the runner for one."""
RUN_PAUSED = Shown("PAUSED", "Paused", "No call starts until you choose Resume. The deadline does not move.")
_STATES = {
    None: ("RUNNING", "Running"),
    Stop.ERROR: ("FAILED", "Failed"),
    Stop.CANCELLED: ("CANCELLED", "Cancelled"),
    Stop.INTERRUPTED: ("CRASHED", "Crashed"),
}


def shown_as(status: Status, outcome: str = "Completed") -> Shown:
    return Shown(*_STATES.get(status.stop, ("COMPLETED", outcome)), status.reason)


def completed_run(accepted: int, problems: int, message: str) -> Shown:
    return Shown("COMPLETED", f"{accepted} of {problems} accepted", message)


@dataclass(frozen=True)
class FlowRun:
    id: str
    name: str
    state: Shown
    parameters: dict[str, Any]
    expected_start: datetime | None
    changed_at: float
    automatic: bool
    """A repeating schedule made it."""
    deployment_id: str | None
    keyed: bool
    """A qedflow command made it, and finds it again by its key. A schedule or the UI made the others."""
    link: str | None
    """The task that stands for it in its parent."""

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> "FlowRun":
        state = body.get("state") or {}
        shown = Shown(state.get("type", "PENDING"), state.get("name", ""), state.get("message") or "")
        due, changed = body.get("expected_start_time"), state.get("timestamp")
        return cls(
            id=body["id"],
            name=body["name"],
            state=shown,
            parameters=body["parameters"],
            expected_start=datetime.fromisoformat(due) if due else None,
            changed_at=datetime.fromisoformat(changed).timestamp() if changed else 0,
            automatic=bool(body.get("auto_scheduled")),
            deployment_id=body.get("deployment_id"),
            keyed=bool(body.get("idempotency_key")) and not body.get("auto_scheduled"),
            link=body.get("parent_task_run_id"),
        )

    @property
    def cancelled_by_operator(self) -> bool:
        # A runner that is told to stop cancels its runs too.
        return self.state.type in ("CANCELLING", "CANCELLED") and "shutting down" not in self.state.message

    @property
    def pause_clicked(self) -> bool:
        """And not yet passed on."""
        return self.state.type == "PAUSED" and self.state not in (PAUSING, PAUSED, RUN_PAUSED)

    def cancelled_since(self, moment: float) -> bool:
        return self.cancelled_by_operator and self.changed_at > moment


class PrefectApi:
    def __init__(
        self,
        url: str,
        environ: Mapping[str, str],
        clock: Clock | None = None,
        patience: float = 10,
        password: Callable[[], str] | None = None,
    ) -> None:
        """``patience`` is for how long one request sits out a rate limit."""
        self.url = url.rstrip("/")
        self.ui_url = self.url.removesuffix("/api")
        self.limited_until = -math.inf
        """Nothing is sent before then, as Prefect's last 429 asked."""
        self._clock = clock or SystemClock()
        self._patience = patience
        self._password = password or (lambda: environ.get("PREFECT_API_AUTH_STRING", ""))
        self._key = environ.get("PREFECT_API_KEY")
        self._http = httpx.AsyncClient(
            base_url=self.url,
            timeout=15,
            auth=self._authorize,
            trust_env=urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1"),
        )

    def _authorize(self, request: httpx.Request) -> httpx.Request:
        if password := self._password():
            request.headers["Authorization"] = f"Basic {base64.b64encode(password.encode()).decode()}"
        elif self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        elif request.url.userinfo:
            return next(httpx.BasicAuth(request.url.username, request.url.password).auth_flow(request))
        return request

    async def aclose(self) -> None:
        await self._http.aclose()

    async def request(self, method: str, path: str, body: object = None) -> Any:
        """The reply's JSON, or None for an empty reply or a 404."""
        try:
            response = await self._send(method, path, body)
            if response.status_code == httpx.codes.NOT_FOUND:
                return None
            if response.status_code == httpx.codes.UNAUTHORIZED:
                raise PrefectUnavailableError(
                    "Prefect wants its password. Run this as the user who started it, "
                    "or set the same QEDFLOW_PASSWORD for both."
                )
            if not response.is_success:
                raise PrefectUnavailableError(
                    f"Prefect answered {response.status_code}: {response.text[:300]}"
                )
            return response.json() if response.content else None
        except (httpx.HTTPError, ValueError) as error:
            raise PrefectUnavailableError(f"Prefect at {self.url} did not answer ({error!r}).") from error

    async def _send(self, method: str, path: str, body: object) -> httpx.Response:
        """Prefect answers 503 when another writer has its SQLite database, having changed nothing."""
        for wait in BUSY_WAITS:
            response = await self._send_within_limit(method, path, body)
            if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                return response
            await self._clock.sleep(wait)
        return await self._send_within_limit(method, path, body)

    async def _send_within_limit(self, method: str, path: str, body: object) -> httpx.Response:
        give_up_at, guess = self._clock.now() + self._patience, 1.0
        while self.limited_until <= give_up_at:
            if (wait := self.limited_until - self._clock.now()) > 0:
                await self._clock.sleep(wait)
            response = await self._http.request(method, path, json=body)
            if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                return response
            now = self._clock.now()
            wait = read_retry_after(response.headers.get("retry-after"), now) or guess
            self.limited_until, guess = max(self.limited_until, now + wait), guess * 2
            if wait > self._patience:
                log.warning("Prefect limits the rate of requests, and asks for a pause of %.0f s.", wait)
        wait = max(1, self.limited_until - self._clock.now())
        raise PrefectRateLimitError(f"Prefect limits the rate of requests. Try again in {wait:.0f} s.")

    async def _existing(self, method: str, path: str, body: object = None) -> Any:
        reply = await self.request(method, path, body)
        if reply is None:
            raise PrefectUnavailableError(f"Prefect has nothing at {path}.")
        return reply

    async def healthy(self) -> bool:
        if self._clock.now() < self.limited_until:
            return True
        try:
            response = await self._http.get("/health", timeout=5)
        except httpx.HTTPError:
            return False
        return response.is_success or response.status_code == httpx.codes.TOO_MANY_REQUESTS

    async def deployment_id(self, flow: str, name: str) -> str:
        """Raises until the runner has registered it."""
        if name == EMBEDDED_DEPLOYMENT and flow in EMBEDDED_NAMES:
            found = await self.request("GET", f"/deployments/name/{flow}/{EMBEDDED_NAMES[flow]}")
            if found is not None:
                return str(found["id"])
        return str((await self._existing("GET", f"/deployments/name/{flow}/{quote(name, safe='')}"))["id"])

    async def has_deployment(self, deployment_id: str) -> bool:
        """If so, a run of it that is gone was deleted by a person, and not lost with a damaged database."""
        return await self.request("GET", f"/deployments/{deployment_id}") is not None

    async def create_run(
        self, deployment_id: str, state: Shown, *, at: datetime | None = None, **fields: object
    ) -> FlowRun:
        """With an ``idempotency_key`` that was used before, this returns the earlier run as it is."""
        body = {"state": _state_body(state, at), **fields}
        path = f"/deployments/{deployment_id}/create_flow_run"
        run = FlowRun.of(await self._existing("POST", path, body))
        if run.deployment_id != deployment_id:
            # The earlier run's deployment has been removed, so no runner would ever take it again.
            body["idempotency_key"] = f"{body.get('idempotency_key')} {deployment_id}"
            run = FlowRun.of(await self._existing("POST", path, body))
        return run

    async def create_link(self, parent_id: str, name: str) -> str:
        """The placeholder task through which Prefect shows a flow run as another's child."""
        body = {"flow_run_id": parent_id, "name": name, "task_key": PROBLEM_FLOW, "dynamic_key": name}
        return str((await self._existing("POST", "/task_runs/", body))["id"])

    async def force_state(self, run_id: str, state: Shown) -> None:
        await self.request(
            "POST", f"/flow_runs/{run_id}/set_state", {"state": _state_body(state), "force": True}
        )

    async def runs(self, **filters: object) -> list[FlowRun]:
        found: list[FlowRun] = []
        while True:
            body = {**filters, "limit": _PAGE, "offset": len(found), "sort": "EXPECTED_START_TIME_ASC"}
            page = await self._existing("POST", "/flow_runs/filter", body)
            found += map(FlowRun.of, page)
            if len(page) < _PAGE:
                return found

    async def runs_by_id(self, ids: Sequence[str]) -> list[FlowRun]:
        return await self.runs(flow_runs={"id": {"any_": list(ids)}}) if ids else []

    async def parent_of(self, run: FlowRun) -> FlowRun | None:
        return next(iter(await self.runs(task_runs={"id": {"any_": [run.link]}})), None) if run.link else None

    async def asked_at(self, run_id: str) -> float | None:
        """When it was last scheduled or retried, other than by a restart."""
        return max((at for at, restart in await self.requests(run_id) if not restart), default=None)

    async def history(self, run_id: str) -> list[dict[str, Any]]:
        """Its states, oldest first."""
        states = await self._existing("GET", f"/flow_run_states/?flow_run_id={run_id}")
        return sorted(states, key=lambda state: datetime.fromisoformat(state["timestamp"]))

    async def requests(self, run_id: str) -> list[tuple[float, bool]]:
        """Each time that it was put in the queue, in order, and whether a restart did that."""
        return sorted(
            (datetime.fromisoformat(state["timestamp"]).timestamp(), state["message"] == RESTARTED.message)
            for state in await self.history(run_id)
            if state["type"] == "SCHEDULED"
        )


def _state_body(state: Shown, at: datetime | None = None) -> dict[str, object]:
    details: dict[str, object] = {"scheduled_time": at.astimezone(UTC).isoformat()} if at else {}
    if state == PAUSED:
        details["pause_reschedule"] = True
    return {
        "type": state.type,
        "name": state.name,
        "message": state.message or None,
        "state_details": details,
    }
