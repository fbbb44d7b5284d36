"""A run's settings as a whole, and what follows from them. ``docs/reference/settings.md`` lists them."""

from typing import Any, Self, get_args

from pydantic import model_validator

from qedflow.core.config.roles import Role, leader_of
from qedflow.core.config.sections import (
    MOST_LIVE_PROBLEMS,
    AgentSettings,
    AlgebraSettings,
    BudgetSettings,
    Ceilings,
    ConsoleSettings,
    ContextSettings,
    DecomposeSettings,
    Endpoint,
    ExportPolicy,
    GateSettings,
    GradeSettings,
    InputSettings,
    LatexSettings,
    LeanSettings,
    LiteratureSettings,
    NotifySettings,
    OneshotSettings,
    PopulationSettings,
    PortfolioSettings,
    PrefectSettings,
    Retries,
    RewardSettings,
    RlcrSettings,
    RoleSettings,
    RunSettings,
    Sampling,
    Section,
    Timeouts,
    ToolSettings,
)
from qedflow.core.errors import ConfigError
from qedflow.core.frozen import sha256
from qedflow.core.scheduling.budget import Limit

__all__ = [
    "DEFAULT_ENDPOINT",
    "MOST_LIVE_PROBLEMS",
    "AgentSettings",
    "AlgebraSettings",
    "BudgetSettings",
    "ContextSettings",
    "DecomposeSettings",
    "Endpoint",
    "ExportPolicy",
    "GateSettings",
    "InputSettings",
    "LatexSettings",
    "LeanSettings",
    "LiteratureSettings",
    "NotifySettings",
    "PopulationSettings",
    "PortfolioSettings",
    "PrefectSettings",
    "Retries",
    "RlcrSettings",
    "Role",
    "RoleSettings",
    "RunSettings",
    "Sampling",
    "Section",
    "Settings",
    "Timeouts",
    "ToolSettings",
    "leader_of",
]

DEFAULT_ENDPOINT = "default"
METERED_OUTPUT_CAP = 2_000_000
"""Output tokens per problem on metered endpoints, when no budget is stated."""
_INPUT_ALLOWANCE = 2
"""The default's limit in dollars is this multiple of what those tokens cost, which leaves half for input."""
NO_ENDPOINT = (
    "No model endpoint is configured. Add --model PROVIDER:NAME. For your own server, set QEDFLOW_BASE_URL, "
    "QEDFLOW_MODEL and QEDFLOW_API_KEY, or add [endpoints.default] to qedflow.toml."
)


class Settings(Section):
    preset: str | None = None
    """A named set of settings, which everything else overrides."""
    run: RunSettings = RunSettings()
    input: InputSettings = InputSettings()
    endpoints: dict[str, Endpoint] = {}
    roles: dict[Role, RoleSettings] = {}
    sampling: Sampling = Sampling()
    timeouts: Timeouts = Timeouts()
    retries: Retries = Retries()
    budget: BudgetSettings = BudgetSettings()
    context: ContextSettings = ContextSettings()
    rlcr: RlcrSettings = RlcrSettings()
    oneshot: OneshotSettings = OneshotSettings()
    population: PopulationSettings = PopulationSettings()
    decompose: DecomposeSettings = DecomposeSettings()
    portfolio: PortfolioSettings = PortfolioSettings()
    agent: AgentSettings = AgentSettings()
    gate: GateSettings = GateSettings()
    grade: GradeSettings = GradeSettings()
    reward: RewardSettings = RewardSettings()
    tools: ToolSettings = ToolSettings()
    algebra: AlgebraSettings = AlgebraSettings()
    literature: LiteratureSettings = LiteratureSettings()
    latex: LatexSettings = LatexSettings()
    lean: LeanSettings = LeanSettings()
    notify: NotifySettings = NotifySettings()
    console: ConsoleSettings = ConsoleSettings()
    prefect: PrefectSettings = PrefectSettings()

    @model_validator(mode="after")
    def _roles_name_known_endpoints(self) -> Self:
        for role, chosen in self.roles.items():
            if chosen.endpoint is not None and chosen.endpoint not in self.endpoints:
                known = ", ".join(self.endpoints) or "none"
                raise ValueError(f"roles.{role} names the endpoint {chosen.endpoint!r}; defined: {known}")
        for name in self.gate.referees:
            if name not in self.endpoints:
                raise ValueError(
                    f"gate.referees names the endpoint {name!r}; defined: {', '.join(self.endpoints)}"
                )
        return self

    @model_validator(mode="after")
    def _another_family_is_there(self) -> Self:
        if self.gate.other_family and self.endpoints:
            author = self.endpoints[self.endpoint_for("solve")].model_family
            if not self.gate.panel or all(self.endpoints[name].model_family == author for name in self.panel):
                raise ValueError(
                    f"gate.other_family needs an endpoint in gate.referees with a model unrelated to {author}"
                )
        return self

    @model_validator(mode="after")
    def _dollars_can_be_counted(self) -> Self:
        unpriced = [name for name, e in self.endpoints.items() if e.prices is None and not e.rented]
        if unpriced and (self.budget.problem.usd or self.budget.run.usd):
            raise ValueError(
                f"a budget in dollars could never be reached; set endpoints.{unpriced[0]}.prices"
            )
        return self

    @property
    def digest(self) -> str:
        """Changes when a setting does that could give an exhausted strategy more to try."""
        models = sorted(f"{name}={endpoint.model}" for name, endpoint in self.endpoints.items())
        sections: dict[str, Any] = dict.fromkeys(("rlcr", "gate", "roles"), True)
        sections |= {"population": {"rounds"}, "decompose": {"replans", "repairs"}}
        return sha256(self.model_dump_json(include=sections) + str(models))[:16]

    @property
    def limits(self) -> tuple[Limit, ...]:
        stated = tuple(
            Limit(scope=scope, measure=measure, amount=amount, setting=f"budget.{scope}.{measure}")
            for scope, ceilings in self.budget.model_dump(exclude_none=True).items()
            for measure, amount in ceilings.items()
        )
        if stated or all(self.endpoints[name].rented for name in self.endpoints_in_use):
            return stated
        setting = "the default; set budget.problem.output_tokens, or rented = true on the endpoint"
        tokens = Limit(
            scope="problem", measure="metered_output_tokens", amount=METERED_OUTPUT_CAP, setting=setting
        )
        in_use = (self.endpoints[name] for name in self.endpoints_in_use)
        dearest = max((e.prices.output for e in in_use if e.prices and not e.rented), default=0)
        if not dearest:
            return (tokens,)
        # A limit on output alone would leave the cost of input without a bound.
        most = _INPUT_ALLOWANCE * METERED_OUTPUT_CAP * dearest / 1e6
        setting = "the default; set budget.problem.usd"
        return tokens, Limit(scope="problem", measure="metered_usd", amount=most, setting=setting)

    def limits_with(self, own: Ceilings | None) -> tuple[Limit, ...]:
        """For a problem whose budget a person has set."""
        if own is None:
            return self.limits
        given = own.model_dump(exclude_none=True)
        budget = self.budget.model_copy(update={"problem": self.budget.problem.model_copy(update=given)})
        return tuple(
            limit.model_copy(update={"setting": "qedflow steer set"})
            if limit.scope == "problem" and limit.measure in given
            else limit
            for limit in self.model_copy(update={"budget": budget}).limits
        )

    @property
    def endpoints_in_use(self) -> list[str]:
        """By a run, which grades nothing."""
        played = (self.endpoint_for(role) for role in get_args(Role) if role != "grade")
        return list(dict.fromkeys((*played, *self.gate.referees)))

    @property
    def families_in_use(self) -> frozenset[str]:
        return frozenset(self.endpoints[name].model_family for name in self.endpoints_in_use)

    def for_role(self, role: Role) -> Self:
        """With that role's endpoint alone, since the others may be long gone."""
        name = self.endpoint_for(role)
        narrowed = {"endpoints": {name: self.endpoints[name]}, "roles": {role: self._role(role)}}
        return self.model_copy(update=narrowed | {"gate": GateSettings(screening=False)})

    @property
    def panel(self) -> tuple[str, ...]:
        return self.gate.referees or (self.endpoint_for("referee"),)

    @property
    def offers_algebra(self) -> bool:
        return self.tools.python if self.algebra.enabled is None else self.algebra.enabled

    @property
    def judges(self) -> tuple[str, ...]:
        """The endpoints whose passes can accept a proof."""
        return tuple(dict.fromkeys(self.panel)) if self.gate.panel else (self.endpoint_for("review"),)

    def _role(self, role: Role) -> RoleSettings:
        return self.roles.get(role) or self.roles.get(leader_of(role)) or RoleSettings()

    def endpoint_for(self, role: Role) -> str:
        """The name of the endpoint that plays a role."""
        named = self._role(role).endpoint
        if named is not None:
            return named
        if DEFAULT_ENDPOINT in self.endpoints:
            return DEFAULT_ENDPOINT
        if len(self.endpoints) == 1:
            return next(iter(self.endpoints))
        if role != "solve" and self._role("solve").endpoint is not None:
            return self.endpoint_for("solve")
        if self.endpoints:
            raise ConfigError(f"No endpoint plays the role {role!r}. Set roles.{role}.endpoint.")
        raise ConfigError(NO_ENDPOINT)

    def sampling_for(self, role: Role, endpoint: str) -> Sampling:
        """The role's values over the endpoint's, over the run's, over the provider's."""
        chosen = self.endpoints[endpoint]
        layers = (chosen.default_sampling, self.sampling, chosen.sampling, self._role(role))
        values: dict[str, object] = {}
        for layer in layers:
            values |= layer.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        return Sampling.model_validate(values)
