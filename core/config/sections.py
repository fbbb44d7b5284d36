"""The tables of the configuration file, with every default. Import them from ``core.config.settings``."""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    model_serializer,
    model_validator,
)

from qedflow.core.config.providers import PROVIDERS, ProviderName
from qedflow.core.config.values import (
    clean_command,
    clean_key,
    clean_ping_url,
    clean_url,
    family_of,
    named_gpu,
    named_prices,
    one_or_more,
    plain_file_name,
    split_addresses,
    split_command,
    split_list,
)
from qedflow.core.durations import parse_duration
from qedflow.core.frozen import Frozen
from qedflow.core.scheduling.prices import Prices

MOST_LIVE_PROBLEMS = 20
"""Prefect on SQLite serves 100 connections, and each live problem holds two or more."""
SILENT_THINKING = 90 * 60.0
"""A hosted model can think for an hour without a token, and hanging up pays for that twice."""

Duration = Annotated[float, BeforeValidator(parse_duration), PlainSerializer(lambda s: f"{s:.3f}s")]
Paths = Annotated[tuple[Path, ...], BeforeValidator(one_or_more)]
Chance = Annotated[float, Field(gt=0, lt=1)]


class Section(Frozen):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)


class ExportPolicy(StrEnum):
    ACCEPTED = "accepted"
    PARTIAL = "partial"
    DRAFT = "draft"


class RunSettings(Section):
    deadline: Duration = 24 * 3600.0
    """The time for the whole run. It is fixed at the first start."""
    reserve: Duration | None = None
    """How long before the deadline work stops. Unset, 14 s plus 0.5% of the run, at most 10 minutes."""
    strategy: str = "portfolio"
    """How to search for a proof."""
    export: ExportPolicy = ExportPolicy.PARTIAL
    """The weakest kind of answer that ships. Under `run.contest` the default is `accepted`."""
    max_live: Annotated[int, Field(ge=1, le=MOST_LIVE_PROBLEMS)] = MOST_LIVE_PROBLEMS
    """Problems at once. Prefect on SQLite serves too few connections for more than 20."""
    offline: bool = False
    """Forbid looking up literature online."""
    contest: bool = False
    """Run unattended: repair the input, wait out endpoint faults, retry failed problems, exit 0."""
    prompts: Path | None = None
    """A folder of templates, each of which replaces the prompt of the same name."""
    on_end: Annotated[tuple[str, ...], BeforeValidator(split_command), AfterValidator(clean_command)] = ()
    """A command, as a list, that runs once when the run is over. No shell runs it."""
    on_end_timeout: Duration = 600.0
    """After this long, that command is killed and counts as failed."""

    @model_validator(mode="before")
    @classmethod
    def _a_contest_ships_no_partial(cls, values: object) -> object:
        """Its rubric gives a sound partial no more than a blank, and an unsound one less."""
        with suppress(ValidationError):  # The field reports that itself, by name.
            if isinstance(values, dict) and TypeAdapter(bool).validate_python(values.get("contest", False)):
                return {"export": ExportPolicy.ACCEPTED, **values}
        return values


class Sampling(Section):
    """Unset values are not sent, so the server's defaults hold."""

    max_tokens: PositiveInt | None = None
    """Unset, 131,072 or the provider's own limit. It doubles for the try after a cut-off reply."""
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """Sent as it is."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sent as it is."""
    reasoning_effort: str | None = None
    """`none`, `minimal`, `low`, `medium`, `high`, `xhigh` or `max`. Unset, a provider gets `high`."""


class RoleSettings(Sampling):
    endpoint: str | None = None
    """The endpoint that plays the role. Unset, `default` or the only one."""


class Endpoint(Section):
    """One model, served by one or more interchangeable replicas."""

    base_url: Annotated[
        tuple[Annotated[str, AfterValidator(clean_url)], ...],
        BeforeValidator(split_list),
        AfterValidator(lambda urls: tuple(dict.fromkeys(urls))),
        Field(min_length=1),
    ]
    """One address, or a list of replicas. A model named `PROVIDER:NAME` needs none."""
    model: Annotated[str, Field(min_length=1)]
    """The model's name at that address, or `PROVIDER:NAME`."""
    provider: ProviderName | None = None
    """Speak this provider's protocol to `base_url`, as to a gateway. `PROVIDER:NAME` sets it."""
    api_key: Annotated[SecretStr, AfterValidator(clean_key)] = Field(default=SecretStr(""), exclude=True)
    """The key itself. A run never records it."""
    api_key_env: str | None = None
    """The variable that holds the key."""
    api_key_file: Path | None = Field(default=None, exclude=True)
    """The file that holds the key."""
    protocol: Literal["chat", "responses"] = "chat"
    """Chat Completions, or the Responses API."""
    family: str | None = None
    """Models of one family share blind spots. By default, the first word of the model's name."""
    miss_rate: Chance | None = None
    """How often it passes a flawed proof as a referee, if that has been measured."""
    tools: bool = True
    """False for a server that refuses tool definitions."""
    images: bool = True
    """False for a model that takes no images. A refusal is learnt, but some servers drop them in silence."""
    rented: bool = False
    """Paid by the hour, so that tokens cost nothing more. Otherwise the endpoint is metered."""
    gpus: PositiveInt | None = None
    """GPUs per replica, for the cost of a run."""
    gpu_hour_usd: Annotated[PositiveFloat | None, BeforeValidator(named_gpu)] = None
    """The price of a GPU-hour: dollars, `b300` or `b200`."""
    slots: PositiveInt | None = None
    """Calls at once per replica, over the whole run. Unset, the cap that the server reports, or 32."""
    context_tokens: PositiveInt | None = None
    """Token caps are lowered to fit it. Unset, what the server or the price list says."""
    prices: Annotated[Prices | None, BeforeValidator(named_prices)] = None
    """Dollars per million tokens, as `{ input, cached, cache_write, output }`, or `deepinfra-kimi-k3`."""
    send_reasoning: bool = True
    """False only for a server that refuses earlier reasoning, since it loses the prefix cache."""
    sampling: Sampling = Sampling()
    """The keys of `[sampling]`, for this endpoint only."""
    extra_body: dict[str, JsonValue] = {}
    """Merged over the body of each request, except for Gemini."""

    @property
    def model_family(self) -> str:
        return (self.family or family_of(self.model)).lower()

    @property
    def key_variable(self) -> str | None:
        """Where its key comes from, if that is not the file or ``QEDFLOW_API_KEY``."""
        usual = PROVIDERS[self.provider].key_variables[-1] if self.provider else None
        return self.api_key_env or (None if self.api_key else usual)

    @property
    def default_sampling(self) -> Sampling:
        if self.provider is None:
            return Sampling()
        return Sampling(max_tokens=PROVIDERS[self.provider].longest_reply, reasoning_effort="high")


class Timeouts(Section):
    connect: Duration = 10.0
    """Until the connection is open."""
    first_token: Duration = 900.0
    """Until the first token. SGLang sends nothing while a request queues and prefills."""
    idle: Duration = 600.0
    """Between tokens. vLLM can be silent for minutes while it holds back a tool call."""
    total: Duration = 3 * 3600.0
    """Over one whole attempt at a call."""

    def for_silent_thinking(self) -> "Timeouts":
        """For a model that may think out of sight. A wait that the user has set stays as it is."""
        return self.model_copy(update=dict.fromkeys(self._unset_waits(), SILENT_THINKING))

    @model_serializer(mode="wrap")
    def _dump(self, dump: SerializerFunctionWrapHandler) -> dict[str, object]:
        """Defaults are left out, so that a resumed run can still tell them from the user's choices."""
        return {name: value for name, value in dump(self).items() if name not in self._unset_waits()}

    def _unset_waits(self) -> set[str]:
        return {"first_token", "idle"} - self.model_fields_set


class Retries(Section):
    replies: PositiveInt = 3
    """Tries in all at a call whose reply is unusable."""
    outage: Duration = 1800.0
    """How long a problem waits for an endpoint. Kimi K3 takes 8 to 15 minutes to reload."""
    first_wait: Duration = 1.0
    """The wait after a failure when no other replica is free. It doubles each time."""
    longest_wait: Duration = 30.0
    """Where that doubling stops."""


class Ceilings(Section):
    tokens: PositiveInt | None = None
    """Input plus output tokens."""
    output_tokens: PositiveInt | None = None
    """Output tokens, reasoning included."""
    usd: PositiveFloat | None = None
    """Dollars, for tokens at the endpoints' `prices`. GPU-hours never count: to stop calling saves none."""


class BudgetSettings(Section):
    problem: Ceilings = Ceilings()
    run: Ceilings = Ceilings()


class GivenSettings(Section):
    files: Paths = ()
    """Notes and figures for the workers, as files or folders. No checker sees them."""
    papers: Paths = ()
    """Published papers for the workers. The citation check reads one if a proof cites it."""
    premises: Annotated[tuple[str, ...], BeforeValidator(one_or_more)] = ()
    """Results that you grant. A proof that uses one is conditional on it."""
    premise_files: Paths = ()
    """Files that each state one such result."""


class ContextSettings(GivenSettings):
    problems: dict[str, GivenSettings] = {}
    """The four keys above for one problem, under `[context.problems.ID]`."""
    shown_characters: NonNegativeInt = 24_000
    """How much of that a worker with tools is shown unasked, shortest notes first."""
    history_tokens: PositiveInt = 90_000
    """A longer conversation starts afresh. Kimi K3 servers have crashed or looped at about this size."""


class RlcrSettings(Section):
    max_rounds: PositiveInt = 42
    """Rounds of writing and review."""
    replan_after: PositiveInt = 2
    """Rounds without an advance before the circuit breaker demands a new plan."""
    trip_after: PositiveInt = 3
    """Rounds without an advance before it gives up."""
    compile_repairs: NonNegativeInt = 3
    """How often a manuscript that does not compile goes back to the worker."""


class OneshotSettings(Section):
    tools: bool = True
    """Offer the tools to the one attempt."""


class PopulationSettings(Section):
    size: PositiveInt = 32
    """Independent candidates at the start."""
    verifications: PositiveInt = 4
    """The most reviews of a candidate. The worst is its score."""
    parents: PositiveInt = 4
    """Candidates chosen in each round. Each yields a patch and a rewrite."""
    rounds: NonNegativeInt = 10
    """Rounds of patches and rewrites."""
    patience: PositiveInt = 8
    """Candidates for which a lone finalist waits for a second top score."""
    finalists: PositiveInt = 4
    """Candidates in the closing knock-out tournament."""
    votes: PositiveInt = 2
    """Votes in each order, for one match."""
    near_duplicate: Annotated[float, Field(gt=0, le=1)] = 0.6
    """Two proofs that share this much of their wording are not both chosen as parents."""
    width: PositiveInt | None = None
    """The most attempts at once. By default, what the slots or the budget allow."""


class DecomposeSettings(Section):
    max_lemmas: PositiveInt = 8
    """Lemmas in a plan."""
    max_depth: PositiveInt = 3
    """The longest chain of lemmas in a plan."""
    attempts: PositiveInt = 3
    """Tries at one lemma, before it counts as stuck."""
    reviews: PositiveInt = 2
    """Reviews of a lemma, which must all pass."""
    replans: NonNegativeInt = 3
    """New plans around a false or stuck lemma. Checked lemmas are kept."""
    time: Duration = 8 * 3600.0
    """After this much work, no plan or proof of a lemma starts."""
    repairs: NonNegativeInt = 4
    """Rounds of review and repair for the assembled proof."""


class PortfolioSettings(Section):
    start_small: bool = True
    """Begin with one attempt and one review, and double both after each failure."""
    oneshots: NonNegativeInt = 4
    """One-shot attempts before the population search."""
    stall_after: PositiveInt = 24
    """Decomposition starts after this many candidates in a row beat no earlier one."""


class AgentSettings(Section):
    preset: Literal["codex"] | None = None
    """Supplies a command, variables and files. Those given here lie over it."""
    command: Annotated[tuple[str, ...], BeforeValidator(split_command)] = ()
    """A list, or a string split as a shell would split it. No shell runs it."""
    env: dict[str, str] = {}
    """Its environment variables."""
    files: dict[Annotated[str, AfterValidator(plain_file_name)], str] = {}
    """Files, by name, written to its home folder before each round."""
    read: Annotated[tuple[str, ...], BeforeValidator(split_list)] = ()
    """Full paths that it may also read."""
    network: bool = False
    """Let it reach more than the bridge."""
    round_time: Duration = 4 * 3600.0
    """The longest that one start of it lasts."""
    memory_mb: PositiveInt = 8192
    """The memory that all its processes may use together."""
    processes: PositiveInt = 256
    """How many processes it may have at once."""
    disk_mb: PositiveInt = 10_240
    """The disk that its workspace may take."""


class GateSettings(Section):
    panel: bool = True
    """Ask a panel of referees. Without it, one passing review accepts."""
    referees: Annotated[tuple[str, ...], BeforeValidator(split_list)] = ()
    """The panel's endpoints. By default, that of the role `referee`."""
    other_family: bool = False
    """Accept nothing that only the author's model family checked."""
    false_acceptance: Chance = 0.01
    """The tolerated chance of accepting a wrong proof, over all of a problem's submissions."""
    miss_rate: Annotated[float, Field(gt=0, le=0.9)] = 0.4
    """How often a referee is taken to pass a flawed proof."""
    passes: PositiveInt | None = None
    """A fixed number of passes per family, in place of the one that holds `false_acceptance`."""
    adjudicators: Annotated[int, Field(ge=1, le=9)] = 3
    """How many judge an objection. A majority decides."""
    adjudicator_error: Annotated[float, Field(ge=0, lt=0.5)] = 0.1
    """How often each of them is taken to err."""
    max_tries: NonNegativeInt = 8
    """The most submissions to the gate per problem, if all referees are related models. 0 is no cap."""
    scope: bool = True
    """Check that the theorem proved settles every clause of the problem."""
    scope_passes: PositiveInt = 3
    """Readings that the scope check must pass."""
    refutation_passes: NonNegativeInt = 3
    """Further passes per family, for a counterexample to a problem that asks for a proof."""
    sanity: bool = True
    """Test the result and its lemmas on small cases, and have the hardest step proved again."""
    citations: bool = True
    """Confirm each outside result, in its source or from what fresh contexts recall."""
    exposition: bool = True
    """Look for faults of writing in a proof, before it goes to the referees."""
    polishes: NonNegativeInt = 1
    """Tries at an edit that mends those faults, before the proof goes to the referees."""
    mends: NonNegativeInt = 3
    """How often a proof goes back to the worker for checked repairs, or for unread results."""
    partial: bool = True
    """Write and check a partial result when no proof is accepted."""
    screening: bool = True
    """Test each referee model on four wrong proofs, and on flaws planted in each proof that it passes."""


class GradeSettings(Section):
    samples: Annotated[int, Field(ge=1, le=99)] = 3
    """Gradings of each answer."""
    calibration: Path | None = None
    """The path of what `qedflow calibrate --judge grader` measured."""


class RewardSettings(Section):
    judges: Annotated[tuple[str, ...], BeforeValidator(split_list)] = ()
    """The endpoints that judge a rollout in training. Unset, the referees."""
    samples: Annotated[int, Field(ge=1, le=99)] = 2
    """Readings of each rollout by each judge. The harshest of all gives the reward."""
    max_characters: PositiveInt = 100_000
    """A longer answer earns 0. Its reasoning does not count."""
    at_once: PositiveInt = 256
    """Rollouts that a process has with the judges. Each endpoint's `slots` still limits its calls."""


AlgebraSystem = Literal["pari_gp", "gap", "singular", "nauty", "z3", "sage", "macaulay2"]


class ToolSettings(Section):
    python: bool = True
    """Offer models sandboxed Python."""
    literature: bool = True
    """Offer models literature look-up."""
    turns: PositiveInt = 30
    """Rounds of tool calls in one step."""
    timeout: Duration = 120.0
    """Processor time for one tool call. On the clock it may take five times as long."""
    long_timeout: Duration = 7200.0
    """For a job that a model marks as long, and for a proof's script. At most half of the time left."""
    long_jobs: PositiveInt | None = None
    """How many of those run at once on a machine. By default, half as many as it has cores."""
    memory_mb: Annotated[int, Field(ge=128)] = 2048
    """For one script, in Python or an algebra system."""
    files_mb: Annotated[int, Field(ge=0, le=32)] = 4
    """The files that one line of work keeps between its tool calls."""
    output_characters: PositiveInt = 12_000
    """The most of a tool's result that the model sees."""

    @property
    def files_bytes(self) -> int:
        return self.files_mb * 10**6


class AlgebraSettings(Section):
    enabled: bool | None = None
    """Offer models the algebra systems that are installed. By default, if `tools.python` is on."""
    without: Annotated[tuple[AlgebraSystem, ...], BeforeValidator(split_list)] = ()
    """Systems to leave out, of `pari_gp`, `gap`, `singular`, `nauty`, `z3`, `sage` and `macaulay2`."""
    read: Paths = ()
    """Further folders that the systems may read, such as a Sage that you built."""


class LiteratureSettings(Section):
    """An empty address switches that catalogue off."""

    arxiv_url: str = "https://export.arxiv.org"
    """For preprints and their text."""
    crossref_url: str = "https://api.crossref.org"
    """For DOIs and journal articles."""
    zbmath_url: str = "https://api.zbmath.org"
    """For books and old papers."""
    openalex_url: str = "https://api.openalex.org"
    """For searches and abstracts."""
    openalex_key_env: str = "OPENALEX_API_KEY"
    """The variable that holds a key for OpenAlex."""
    email: str | None = None
    """Sent to Crossref only, for its faster "polite" pool."""
    papers: Path | None = None
    """A folder of your own papers. It is read even offline."""


class InputSettings(Section):
    split: bool = False
    """Read a text file of numbered problems as several problems."""
    statement_key: str | None = None
    """The field or column that holds the statement."""
    id_key: str | None = None
    """The field or column that holds the id."""
    figures: dict[str, Paths] = {}
    """By problem id, images that belong to its statement and that its TeX does not include."""


class LatexSettings(Section):
    max_pages: PositiveInt = 16
    """The page limit of an answer."""
    timeout: Duration = 60.0
    """For all the passes of one compile."""
    plain_replies: bool = False
    """Take a worker's reply as a manuscript even if nothing in it marks it as one."""


class LeanSettings(Section):
    project: Path | None = None
    """A built Lake project whose libraries, such as Mathlib, Lean files may import."""
    timeout: Duration = 300.0
    """Processor time for one Lean process. Judging a proof takes three, and its statement two."""
    memory_mb: Annotated[int, Field(ge=512)] = 8192
    """For one Lean process."""
    processes: PositiveInt = 2
    """How many Lean processes a run has at once."""
    automation: bool = True
    """Try Lean's own tactics on a Lean problem, and on each of its lemmas, before asking a model."""
    formalise: bool | None = None
    """Formalise accepted proofs unasked, if all endpoints are rented. Unset: if there is a project."""
    statements: PositiveInt = 3
    """When formalising, how often a statement is written before it is given up as unfaithful."""
    attempts: PositiveInt = 4
    """When formalising, the attempts at a proof, each with its repairs. The negation gets half as many."""


class NotifySettings(Section):
    """A run never records these addresses, since they hold secrets."""

    urls: Annotated[tuple[SecretStr, ...], BeforeValidator(split_addresses)] = Field(default=(), exclude=True)
    """Apprise addresses, each of which gets every alert."""
    heartbeat_url: Annotated[SecretStr, AfterValidator(clean_ping_url)] = Field(
        default=SecretStr(""), exclude=True
    )
    """An address that is pinged while the run is alive, such as a Healthchecks check's."""
    heartbeat_every: Duration = 60.0
    """The time between those pings."""
    include_text: bool = False
    """Let alerts quote questions, conditions and error messages, which can reveal the mathematics."""


class ConsoleSettings(Section):
    enabled: bool = True
    """With false, `run`, `resume` and `serve` start no console. `qedflow ui` still does."""
    port: Annotated[int, Field(ge=0, le=65535)] = 4300
    """The console's port. It takes a free one if this is in use."""


class PrefectSettings(Section):
    enabled: bool = True
    """With false, problems run as plain processes and Prefect's UI is not started."""
    port: Annotated[int, Field(ge=0, le=65535)] = 4200
    """The UI's port. A run takes a free one if this is in use."""
    patience: Duration = 180.0
    """How long Prefect may be down before the run goes on without it; at most half of the run."""
