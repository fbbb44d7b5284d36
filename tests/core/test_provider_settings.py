"""``PROVIDER:NAME``: what it fills in, what it leaves alone, and where keys may go."""

from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import patch

import pytest

from qedflow.cli.options import overrides
from qedflow.core.chat import Usage
from qedflow.core.clock import Deadline
from qedflow.core.config.loading import load_settings
from qedflow.core.config.own_start import remember_start
from qedflow.core.config.reloading import current_settings
from qedflow.core.errors import ConfigError
from qedflow.core.output.manifest import Manifest
from qedflow.evals.rehearsal.scenario import rehearsal_settings
from qedflow.flows.run.notices import budget_notices, gate_notices

CLAUDE, GPT = "anthropic:claude-opus-5", "openai:gpt-6-sol"
KEYS = {"ANTHROPIC_API_KEY": "anthropic-key", "OPENAI_API_KEY": "openai-key"}
OWN_SERVER = {"QEDFLOW_BASE_URL": "http://node:30000/v1", "QEDFLOW_MODEL": "k3", "QEDFLOW_API_KEY": "own-key"}


def write(text):
    Path("qedflow.toml").write_text(text)
    return Path("qedflow.toml")


def main(environ, *flags, path=None):
    return load_settings(path, environ, overrides(*flags)).endpoints["default"]


def test_the_flag_the_variable_and_the_file_mean_the_same():
    path = write(f'[endpoints.default]\nmodel = "{CLAUDE}"\n')
    endpoint = main(KEYS, None, CLAUDE)
    assert endpoint == main(KEYS | {"QEDFLOW_MODEL": CLAUDE}) == main(KEYS, path=path)
    assert (endpoint.provider, endpoint.model, endpoint.model_family) == (
        "anthropic",
        "claude-opus-5",
        "claude",
    )
    assert endpoint.api_key.get_secret_value() == "anthropic-key"
    assert endpoint.context_tokens == 1_000_000


@pytest.mark.parametrize(("hour", "charged"), [(2, 3.96), (12, 1.98)])
def test_a_call_is_priced_at_its_hour_and_a_ceiling_at_the_dearest(hour, charged):
    with patch("time.time", return_value=datetime(2026, 12, 1, hour, tzinfo=UTC).timestamp()):
        prices = main({"DEEPSEEK_API_KEY": "key"}, None, "deepseek:deepseek-v4-pro").prices
        assert prices.cost(Usage(input_tokens=0, output_tokens=10**6)) == pytest.approx(charged)
        assert (prices.input, prices.output, prices.dearest) == pytest.approx((1.32, 3.96, 3.96))


def test_a_name_beside_an_address_is_only_a_name():
    endpoint = main(KEYS | OWN_SERVER | {"QEDFLOW_MODEL": GPT})
    assert (endpoint.provider, endpoint.model, endpoint.api_key.get_secret_value()) == (None, GPT, "own-key")


def test_the_flag_replaces_another_endpoint_whole():
    path = write(
        '[endpoints.default]\nbase_url = "http://n/v1"\nmodel = "k3"\napi_key = "own"\nrented = true\n'
    )
    clean = main(KEYS, None, CLAUDE)
    assert main(KEYS | OWN_SERVER, None, CLAUDE) == main(KEYS, "b300-pair", CLAUDE, path=path) == clean
    with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY is not set"):
        main(OWN_SERVER, None, CLAUDE)


def test_the_files_settings_for_the_same_model_stay_under_the_flag():
    text = '[endpoints.default]\nprovider = "anthropic"\nmodel = "claude-opus-5"\nbase_url = "https://gate.test"\n'
    endpoint = main(KEYS, None, CLAUDE, path=write(text + "prices = { input = 1, output = 2 }\n"))
    assert (endpoint.model, endpoint.base_url) == ("claude-opus-5", ("https://gate.test/v1",))
    assert endpoint.prices.cost(Usage(input_tokens=10**6, output_tokens=10**6)) == 3


def test_referees_form_the_panel_and_the_model_does_the_rest():
    settings = load_settings(None, KEYS, overrides(None, CLAUDE, [GPT, "default", GPT]))
    assert [settings.endpoints[name].model_family for name in settings.panel] == ["gpt", "claude"]
    assert settings.endpoint_for("review") == settings.endpoint_for("solve") == "default"
    assert settings.sampling_for("referee", "referee").model_dump(exclude_none=True) == {
        "max_tokens": 128_000,
        "reasoning_effort": "high",
    }


@pytest.mark.parametrize(
    ("model", "environ", "address", "family"),
    [
        ("ollama:qwen3:30b", {}, "http://localhost:11434/v1", "qwen"),
        ("ollama:qwen3", {"OLLAMA_HOST": "box"}, "http://box:11434/v1", "qwen"),
        (
            " Google: gemini-3.5-flash",
            {"GEMINI_API_KEY": "k"},
            "https://generativelanguage.googleapis.com/v1",
            "gemini",
        ),
        (
            "openrouter:anthropic/claude-opus-5",
            {"OPENROUTER_API_KEY": "k"},
            "https://openrouter.ai/api/v1",
            "claude",
        ),
        (
            "bedrock:eu.anthropic.claude-opus-4-6-v1:0",
            {"AWS_REGION": "eu-west-1"},
            "https://bedrock-runtime.eu-west-1.amazonaws.com/v1",
            "claude",
        ),
        ("bedrock:us.deepseek.r1-v1:0", {"AWS_ENDPOINT_URL": "http://x:1"}, "http://x:1/v1", "deepseek"),
    ],
)
def test_each_provider_has_its_address_and_one_model_has_one_family(model, environ, address, family):
    endpoint = main(environ, None, model)
    assert (endpoint.base_url, endpoint.model_family) == ((address,), family)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("antropic:claude", "Did you mean .?anthropic"),
        ("openai:", "the model's name is missing"),
        ("claude-opus-5", "name it as PROVIDER:NAME"),
        ("gemini:gemini-3.5-flash", "GEMINI_API_KEY is not set"),
    ],
)
def test_a_slip_in_the_model_is_named(model, message):
    with pytest.raises(ConfigError, match=message):
        main(KEYS, None, model)


def test_a_known_providers_address_is_priced_too():
    endpoint = main({"QEDFLOW_BASE_URL": "https://api.openai.com/v1", "QEDFLOW_MODEL": "gpt-6-sol"})
    short, long = (endpoint.prices.cost(Usage(input_tokens=n, output_tokens=0)) for n in (100_000, 300_000))
    assert (endpoint.provider, short, long) == (None, pytest.approx(0.2), pytest.approx(1.2))


def test_a_metered_run_says_the_most_that_it_can_cost():
    def notices(model, **more):
        return " ".join(budget_notices(load_settings(None, KEYS, overrides(None, model, [GPT]) | more), 3))

    # Twice 2,000,000 tokens at $25 a million, for three problems and the screening.
    assert "At most $400.00 will be spent" in notices(CLAUDE)
    assert "At most $7.00 will be spent" in notices(CLAUDE, budget={"run": {"usd": 7}})
    assert "the cost has no bound" in notices(CLAUDE, budget={"problem": {"output_tokens": 7}})
    assert "The price of claude-unheard-of is not known" in notices("anthropic:claude-unheard-of")


def manifest_of(environ, flags, path=None):
    settings = load_settings(path, environ, flags)
    manifest = Manifest(
        run_id="r",
        deadline=Deadline.starting(0, 60),
        input=Path("p.json"),
        problems=(),
        config=path or Path("absent.toml"),
        overrides=flags,
        settings=settings.model_dump(mode="json"),
    )
    remember_start(manifest, settings, path)
    return manifest


def test_a_resume_keeps_its_gateway_and_hands_no_key_to_another_server():
    gateway = KEYS | {"ANTHROPIC_BASE_URL": "https://gate.test"}
    for manifest in (
        manifest_of(gateway, overrides(None, CLAUDE)),
        manifest_of(gateway | {"QEDFLOW_MODEL": CLAUDE}, {}),
    ):
        assert current_settings(manifest, KEYS).endpoints["default"] == main(gateway, None, CLAUDE)
    assert current_settings(manifest, KEYS | OWN_SERVER).endpoints["default"] == main(OWN_SERVER)


def test_one_endpoints_gateway_gets_no_other_key():
    gateway = 'provider = "openai"\nmodel = "m"\nbase_url = "https://gate.test"\napi_key_env = "GATE_KEY"\n'
    direct, environ = f'model = "{GPT}"\n', KEYS | {"GATE_KEY": "gate-key"}
    path = write(f"[endpoints.default]\n{direct}[endpoints.other]\n{gateway}")
    manifest = manifest_of(environ, {}, path)
    assert current_settings(manifest, environ).endpoints["default"] == main(KEYS, None, GPT)
    write(f"[endpoints.default]\n{direct}[endpoints.other]\n{direct}")
    assert current_settings(manifest, environ).endpoints["other"] == main(KEYS, None, GPT)


def test_an_address_from_the_variables_gets_the_key_beside_it():
    path = write('[endpoints.default]\nprovider = "anthropic"\nmodel = "claude-opus-5"\n')
    assert main(KEYS | OWN_SERVER, path=path).api_key.get_secret_value() == "own-key"


def test_the_most_that_a_token_budget_costs_allows_for_long_prompts():
    settings = load_settings(None, KEYS, overrides(None, GPT) | {"budget": {"run": {"tokens": 10**6}}})
    assert "At most $15.00 will be spent" in " ".join(budget_notices(settings, 1))


def test_a_rehearsal_needs_no_key_and_keeps_the_prices():
    settings = rehearsal_settings(None, {}, overrides(None, CLAUDE, [GPT]))
    assert [(e.prices.output, e.rented) for e in settings.endpoints.values()] == [(25, False), (10, False)]


def test_the_advice_on_referees_ends_the_notice_when_it_is_followed():
    def notices(*referees):
        return " ".join(gate_notices(load_settings(None, KEYS, overrides(None, CLAUDE, list(referees)))))

    assert "one family of models (gpt)" in notices(GPT) and "give --referee twice" in notices(GPT)
    assert "one family" not in notices(GPT, "default")
