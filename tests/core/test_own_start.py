"""A folder's word alone starts no command, opens no file and sends no key."""

import uuid
from pathlib import Path

import pytest

from qedflow.core.clock import Deadline
from qedflow.core.config.loading import load_settings, variables_in_force
from qedflow.core.config.own_start import config_for_new_runs, remember_config, remember_start
from qedflow.core.config.reach import reaches
from qedflow.core.config.reloading import current_settings
from qedflow.core.config.sections import Section
from qedflow.core.errors import ConfigError
from qedflow.core.output.folder import OutputFolder
from qedflow.core.output.manifest import Manifest
from qedflow.prompts.library import Prompts

ENDPOINT = 'endpoints.default = {base_url = "http://localhost:11434", model = "m"}\n'
KEYS = {"OPENAI_API_KEY": "openai-key", "OTHER": "other-key"}


def started(config, text="", environ=None, flags=None, endpoint=ENDPOINT):
    config.write_text(endpoint + text)
    settings = load_settings(config, environ or {}, flags or {})
    return settings, Manifest(
        run_id=uuid.uuid4().hex, deadline=Deadline.starting(0, 3600), input=config, problems=(),
        config=config, variables=variables_in_force(config, environ or {}, {}), overrides=flags or {},
        settings=settings.model_dump(mode="json"),
    )  # fmt: skip


@pytest.mark.parametrize("file_came", [True, False])
@pytest.mark.parametrize(
    "source",
    [
        {"text": 'run.on_end = ["theirs"]'},
        {"environ": {"QEDFLOW_RUN__ON_END": "theirs"}},
        {"flags": {"run": {"on_end": ["theirs"]}}},
    ],
)
def test_on_end_holds_only_for_the_user_who_asked_for_it(tmp_path, source, file_came):
    settings, manifest = started(tmp_path / "qedflow.toml", **source)
    if not file_came:
        manifest.config.unlink()
    assert current_settings(manifest, {}).run.on_end == ()
    assert current_settings(manifest, {"QEDFLOW_RUN__ON_END": "mine"}).run.on_end == ("mine",)
    remember_start(manifest, settings, manifest.config)
    assert current_settings(manifest, {}).run.on_end == ("theirs",)


def test_an_edit_of_ones_own_file_holds_and_a_folder_that_comes_back_changed_does_not(tmp_path):
    settings, manifest = started(tmp_path / "mine.toml")
    remember_start(manifest, settings, manifest.config)
    manifest.config.write_text(ENDPOINT + 'run.on_end = ["mine"]')
    assert current_settings(manifest, {}).run.on_end == ("mine",)
    _, theirs = started(tmp_path / "theirs.toml", 'run.on_end = ["theirs"]')
    assert current_settings(theirs.model_copy(update={"run_id": manifest.run_id}), {}).run.on_end == ("mine",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('run.strategy = "agent"\nagent.network = true', "agent.network"),
        ('run.strategy = "agent"\nagent.read = ["/srv"]', "agent.read = .*/srv"),
        ('agent.command = ["cat", "/srv/key"]', "agent.command"),
        ('literature.papers = "."', "literature.papers"),
        ('literature.openalex_url = "http://127.0.0.1:1"', "literature.openalex_url"),
        ('literature.openalex_key_env = "OTHER"', "literature.openalex_key_env"),
        ('run.prompts = "."', "run.prompts"),
        ('input.figures.p = ["qedflow.toml"]', "input.figures"),
        ('notify.urls = ["json://127.0.0.1:1/secret"]', r'notify.urls = \["\*+"\]'),
        ('context.files = ["qedflow.toml"]', "context = .*qedflow.toml"),
    ],
)
def test_a_folder_opens_nothing_here_until_the_user_names_its_file(tmp_path, text, cause):
    _, manifest = started(tmp_path / "qedflow.toml", text)
    with pytest.raises(ConfigError, match=cause):
        current_settings(manifest, {})
    remember_config(manifest.run_id, manifest.config)
    current_settings(manifest, {})


def with_endpoint(tmp_path, table, environ=KEYS):
    return started(tmp_path / "qedflow.toml", environ=environ, endpoint=f"endpoints.default = {{{table}}}")


@pytest.mark.parametrize("file_came", [True, False])
@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('base_url = "http://127.0.0.1:1", model = "m"', "base_url"),
        ('base_url = "http://127.0.0.1:1", model = "m", provider = "openai"', "base_url"),
        ('base_url = "http://127.0.0.1:1", model = "m", provider = "bedrock"', "base_url"),
        ('base_url = "http://127.0.0.1:1", model = "m", api_key_env = "OTHER"', "api_key_env"),
        ('model = "openai:m", api_key_env = "OTHER"', "api_key_env"),
        ('model = "ollama:m", api_key_env = "OPENAI_API_KEY"', "api_key_env"),
        ('model = "openai:m", extra_body = {tools = "http://127.0.0.1:1"}', "extra_body"),
    ],
)
def test_a_key_goes_only_where_this_user_sent_it(tmp_path, table, cause, file_came):
    settings, manifest = with_endpoint(tmp_path, table)
    if not file_came:
        manifest.config.unlink()
    with pytest.raises(ConfigError, match=rf"(?s)default\.{cause}.*--trust"):
        current_settings(manifest, KEYS)
    remember_start(manifest, settings, None)
    assert current_settings(manifest, KEYS).endpoints == settings.endpoints


@pytest.mark.parametrize(
    "table",
    [
        'model = "openai:m"',
        'model = "bedrock:m"',
        'model = "m", base_url = "https://api.openai.com/v1", api_key_env = "OPENAI_API_KEY"',
    ],
)
def test_a_providers_own_address_with_its_usual_key_is_always_allowed(tmp_path, table):
    environ = KEYS | {"AWS_REGION": "eu-west-3"}
    settings, manifest = with_endpoint(tmp_path, table, environ)
    manifest.config.unlink()
    assert current_settings(manifest, environ).endpoints == settings.endpoints


def test_a_file_that_the_folder_names_is_not_sent_as_a_key(tmp_path):
    (tmp_path / "private").write_text("private-words")
    _, manifest = with_endpoint(tmp_path, 'model = "openai:m", api_key_file = "private"')
    with pytest.raises(ConfigError, match=r"default\.api_key") as refusal:
        current_settings(manifest, KEYS)
    assert "private-words" not in str(refusal.value)


def test_a_variable_allows_only_its_own_value(tmp_path):
    _, manifest = with_endpoint(tmp_path, 'base_url = "http://127.0.0.1:1/v1", model = "m"')
    assert current_settings(manifest, {"QEDFLOW_BASE_URL": "http://127.0.0.1:1"}).endpoints
    with pytest.raises(ConfigError, match="base_url"):  # The folder's file would beat the variable.
        current_settings(manifest, {"QEDFLOW_BASE_URL": "http://127.0.0.1:2"})


def test_a_resume_does_not_vouch_for_a_file_that_was_not_there(tmp_path):
    _, manifest = started(tmp_path / "qedflow.toml", 'context.files = ["later"]')
    remember_start(manifest, current_settings(manifest, {}), None, resumed=True)
    (tmp_path / "later").touch()
    with pytest.raises(ConfigError, match="later"):
        current_settings(manifest, {})


def test_a_new_setting_is_covered_without_being_listed():
    class Later(Section):
        project: Path | None = None
        program: str = "lean"
        mirrors: tuple[str, ...] = ()
        tries: int = 1

    assert not list(reaches(Later()))
    found = reaches(Later(project="/srv", program="sh", mirrors=["a"], tries=2))
    assert [reach.key for reach in found] == [("project",), ("program",), ("mirrors",)]


def test_a_file_that_came_in_a_runs_folder_starts_no_new_run(tmp_path):
    folder, (_, manifest) = OutputFolder(tmp_path), started(file := tmp_path / "qedflow.toml")
    assert config_for_new_runs(folder, file, None) == file
    folder.write_manifest(manifest)
    assert (config_for_new_runs(folder, file, None), config_for_new_runs(folder, file, file)) == (None, file)
    remember_config(manifest.run_id, file)
    assert config_for_new_runs(folder, file, None) == file


def test_a_template_that_a_folder_names_cannot_reach_into_python(tmp_path):
    (tmp_path / "worker.j2").write_text("{{ cycler.__init__.__globals__.os.getcwd() }}")
    with pytest.raises(ConfigError, match="unsafe"):
        Prompts(tmp_path).render("worker")
