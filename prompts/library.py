"""Rendering the prompt templates."""

import difflib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import jinja2
import jinja2.meta
import jinja2.sandbox

from qedflow.core.errors import ConfigError, InputError
from qedflow.core.text import read_text

TEMPLATES = Path(__file__).parent / "templates"
_MOST_BYTES = 1024 * 1024
_TAGS = (
    "problem|manuscript|findings?|verdict|assessment|progress|status|think(?:ing)?"
    "|clauses?|quote|asks|task|stance|claim|original|references|results?|statement|source|paper|passage"
    "|approach|lemma|outline|notebook|proof|rival|solution|correctness|exposition|attribution"
    "|repair|reading|correction|assumption|hardest|topic|work|flaw"
    "|context|note|granted|premise|figures|replacement|recollection|advice|script"
)
_DELIMITER = re.compile(rf"<(?=\s*(?:/\s*)?(?:{_TAGS})(?:\s*>|\s+\w+\s*=))", re.IGNORECASE)
VERDICT_LINE = re.compile(r"^[#*_ \t]{0,12}(?:final |overall )?verdict[*_ \t]{0,6}(?::|$)", re.I | re.M)
"""How a model labels a verdict when it leaves out the tags."""


def quoted(text: object) -> str:
    """Text that cannot close its own delimiters or pose as a verdict. All else is untouched."""
    escaped = re.sub(r"\[(?=/?THINK\])", "&#91;", _DELIMITER.sub("&lt;", str(text)))
    return VERDICT_LINE.sub(r"(quoted) \g<0>", escaped)


def _users_template(path: Path) -> tuple[str, str, Callable[[], bool]] | None:
    if not path.is_file():
        return None
    saved = path.stat().st_mtime_ns
    try:
        source = read_text(path, _MOST_BYTES)
    except InputError as error:
        raise ConfigError(str(error)) from None
    return source, str(path), lambda: path.is_file() and path.stat().st_mtime_ns == saved


def _environment(overrides: Path | None) -> jinja2.Environment:
    # A copied folder can name templates of its own, and a plain environment would let them run code.
    environment = jinja2.sandbox.SandboxedEnvironment(
        loader=jinja2.ChoiceLoader(
            [
                jinja2.FunctionLoader(lambda name: _users_template(overrides / name) if overrides else None),
                jinja2.FileSystemLoader(TEMPLATES),
            ]
        ),
        undefined=jinja2.StrictUndefined,
        auto_reload=overrides is not None,  # Only a user's templates change during a run.
        trim_blocks=True,
        lstrip_blocks=True,
        # LaTeX has {#1} in it, which Jinja would take for the start of a comment.
        comment_start_string="{##",
        comment_end_string="##}",
    )
    environment.filters["quoted"] = quoted
    return environment


@cache
def _built_in() -> jinja2.Environment:
    """Compiled once, for all the problems of a process."""
    return _environment(None)


class Prompts:
    """A file in the user's folder replaces the built-in template of the same name."""

    def __init__(self, overrides: Path | None = None) -> None:
        self._environment = _environment(overrides) if overrides else _built_in()
        if overrides is not None:
            self._check(overrides)

    def render(self, name: str, **values: object) -> str:
        try:
            return self._environment.get_template(f"{name}.j2").render(values).strip()
        except jinja2.TemplateError as error:
            raise ConfigError(f"The prompt {name}.j2 cannot be rendered: {error}.") from error

    def variables(self, file_name: str) -> set[str]:
        """A run meets an unknown one only when it renders that prompt, which may be hours in."""
        assert self._environment.loader is not None
        source = self._environment.loader.get_source(self._environment, file_name)[0]
        return jinja2.meta.find_undeclared_variables(self._environment.parse(source))

    def _check(self, overrides: Path) -> None:
        if not overrides.is_dir():
            raise ConfigError(f"run.prompts names {overrides}, which is not a folder.")
        known = sorted(path.name for path in TEMPLATES.glob("*.j2"))
        for path in overrides.glob("[!.]*.j2"):
            if path.name not in known:
                near = difflib.get_close_matches(path.name, known, 1, 0)[0]
                raise ConfigError(f"{path} replaces no built-in prompt. Did you mean {near}?")
            try:
                self._environment.get_template(path.name)
            except jinja2.TemplateSyntaxError as error:
                raise ConfigError(f"{path} is not a UTF-8 Jinja template: {error}.") from error
