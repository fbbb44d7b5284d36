"""Who gets a slot and a share of the budget next: the broker's decision, as a pure function."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum

from qedflow.core.frozen import Frozen
from qedflow.core.gate.screening import SCREENING
from qedflow.core.scheduling.budget import Account, Limit, Spend, TokenAllowance, allowance

SMALLEST_USEFUL_REPLY = 256
_NEW = Account()


class Priority(IntEnum):
    """Lower goes first. A check can end a problem, so it goes before more writing."""

    GATE = 0
    CONTINUE = 1
    """A conversation's next turn, while its earlier ones are still cached."""
    REVIEW = 2
    WRITE = 3
    SPARE = 4
    """Formalising a proof that is accepted already."""


on_claim: ContextVar[Callable[[], None]] = ContextVar("on_claim", default=lambda: None)
"""Called when a call starts to wait for a slot."""
on_uptake: ContextVar[Callable[[], None]] = ContextVar("on_uptake", default=lambda: None)
"""Called when a server starts to answer. A wide search sets it per branch, to learn of room."""


class Claim(Frozen):
    """A call's request for a slot and for its worst-case cost."""

    problem: str
    priority: int
    problem_priority: int = 0
    """As a person has set it. Among calls of one ``priority``, higher goes first."""
    replicas: dict[str, int]
    """The replicas that would do, preferred first, each with its number of slots."""
    max_tokens: int
    prompt: Spend = Spend()
    per_token: Spend = Spend()
    limits: tuple[Limit, ...] = ()
    searches: bool = False
    """It must leave its own problem's reserve too."""
    continues: bool = False
    """It is a later turn of an answer, and may be short."""
    hold_for: float
    """The grant expires after this many seconds, even if its holder hangs."""


class Grant(Frozen):
    replica: str | None
    """None when the budget allows no call."""
    max_tokens: int
    binding: Limit | None = None
    """The limit that cut ``max_tokens`` below the claim's."""
    kept_back: bool = False
    """A check would have been allowed more."""


@dataclass
class Ticket:
    number: int
    claim: Claim
    grant: Grant | None = None

    @property
    def reserved(self) -> Spend:
        if self.grant is None or self.grant.replica is None:
            return Spend()
        return self.claim.prompt.plus(self.claim.per_token, self.grant.max_tokens)


def dispatch(tickets: Sequence[Ticket], accounts: Mapping[str, Account]) -> list[Ticket]:
    """Answer every waiting ticket that can be answered now, and return those."""
    holding = [ticket for ticket in tickets if ticket.grant and ticket.grant.replica]
    busy = Counter(ticket.grant.replica for ticket in holding if ticket.grant)
    held = Counter(ticket.claim.problem for ticket in holding)
    waiting = [ticket for ticket in tickets if ticket.grant is None]
    answered = []

    def free_replica(ticket: Ticket) -> str | None:
        return next((name for name, slots in ticket.claim.replicas.items() if busy[name] < slots), None)

    while waiting := [ticket for ticket in waiting if free_replica(ticket)]:
        ticket = min(
            waiting,
            key=lambda t: (t.claim.priority, -t.claim.problem_priority, held[t.claim.problem], t.number),
        )
        waiting = [other for other in waiting if other is not ticket]
        ticket.grant = _within_budget(ticket.claim, free_replica(ticket), holding, accounts)
        if ticket.grant is not None:
            answered.append(ticket)
            if ticket.grant.replica is not None:
                holding.append(ticket)
                busy[ticket.grant.replica] += 1
                held[ticket.claim.problem] += 1
    return answered


def _within_budget(
    claim: Claim, replica: str | None, holding: Sequence[Ticket], accounts: Mapping[str, Account]
) -> Grant | None:
    """None means wait: calls in flight have reserved what this one needs, and may not use it all."""
    if not claim.limits:
        return Grant(replica=replica, max_tokens=claim.max_tokens)

    def allowed(in_flight: Sequence[Ticket], accounts: Mapping[str, Account] = accounts) -> TokenAllowance:
        left = [(limit, _left_for(claim, limit, in_flight, accounts)) for limit in claim.limits]
        return allowance(claim.max_tokens, claim.prompt, claim.per_token, left)

    alone, least = allowed(()), SMALLEST_USEFUL_REPLY
    if claim.searches and not claim.continues and (reserve := accounts.get(claim.problem, _NEW).reserve):
        least = max(least, reserve.usual_reply)  # An attempt that is cut off is paid for in vain.
    no_claim = {"reserve": None, "waiting": False}
    unreserved = (
        {n: it.model_copy(update=no_claim) for n, it in accounts.items()} if alone.binding else accounts
    )
    kept_back = allowed((), unreserved).output_tokens > alone.output_tokens
    if alone.output_tokens < min(claim.max_tokens, least):
        return Grant(replica=None, max_tokens=0, binding=alone.binding, kept_back=kept_back)
    if holding and allowed(holding).output_tokens < alone.output_tokens:
        return None
    return Grant(replica=replica, max_tokens=alone.output_tokens, binding=alone.binding, kept_back=kept_back)


def _left_for(
    claim: Claim, limit: Limit, in_flight: Sequence[Ticket], accounts: Mapping[str, Account]
) -> float:
    """What is neither spent, nor held by calls in flight, nor kept back from this call."""
    measure, own = limit.measure, accounts.get(claim.problem, _NEW)
    if limit.scope == "problem":
        accounts = {claim.problem: own}
        in_flight = [ticket for ticket in in_flight if ticket.claim.problem == claim.problem]
    held = defaultdict[str, float](float)
    for ticket in in_flight:
        held[ticket.claim.problem] += ticket.reserved.amount(measure)
        if claim.searches and ticket.claim.searches and own.reserve:
            held[ticket.claim.problem] += own.reserve.review.amount(measure)
    left = limit.amount - sum(it.amount(measure) for it in accounts.values()) - sum(held.values())
    active = {name: it for name, it in accounts.items() if it.waiting or it.reserve}
    share = (limit.amount - sum(it.amount(measure) for n, it in accounts.items() if n not in active)) / max(
        1, len(active)
    )
    others = {name: it for name, it in active.items() if name != claim.problem}
    kept = sum(it.reserve.unused(measure, share) for it in others.values() if it.reserve)
    if not claim.searches:  # If the reserves have outgrown what is left, each problem may still use its own.
        entitled = own.reserve.unused(measure, share) - held[claim.problem] if own.reserve else 0
        return left if claim.problem == SCREENING else max(left - kept, min(left, entitled))
    kept += sum(max(0, share - it.amount(measure) - held[n]) for n, it in others.items() if it.waiting)
    if own.reserve and (size := own.reserve.size(measure, share)):
        kept += size + own.reserve.review.amount(measure)
        if limit.scope == "run" and not accounts.get(SCREENING, _NEW).tokens:
            kept += own.reserve.screening.amount(measure)
    elif own.waiting and held[claim.problem]:
        kept += share / 2  # Nothing is measured yet, and a wide first wave could spend it all.
    return left - kept
