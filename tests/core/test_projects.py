"""Statements and manuscripts that are spread over a project's files."""

import gzip
import io
import json
import zipfile
from pathlib import Path

import pytest
from projects import THIN, document, tarred, write

from qedflow.core.config.settings import InputSettings
from qedflow.core.errors import InputError
from qedflow.core.problems.problem import Problem
from qedflow.core.problems.reader import read_problems
from qedflow.core.projects.source import read_source
from qedflow.evals.grading.answers import read_papers, read_references


def statement(text, files=()):
    (problem,) = read_problems(write({"main.tex": text, **dict(files)}) / "main.tex").problems
    return problem.latex


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


@pytest.mark.parametrize(
    "command",
    [
        r"\input{d/m}",
        r"\input {./d/m.tex}",
        r"\input d/m",
        r"\input d/m.tex",
        r'\input{"d/m"}',
        "\\input%\n{d/m}",
        r"\include{d/m}",
        r"\subfile{d/m}",
        r"\import{d/}{m}",
        r"\subimport*{d}{m}",
        r"\InputIfFileExists{d/m}{}{\input{gone}}",
        r"\IfFileExists{gone}{\input{gone}}{\input{d/m}}",
        r"\def\here{d}\input{\here/m}",
        r"\newcommand{\chap}[1]{\input{d/#1}}\chap{m}",
        r"\iffalse\input{gone}\else\input{d/m}\fi",
        r"\newif\iflong\longtrue\iflong\input{d/m}\else\input{gone}\fi",
        r"$a \iff b$ 5\% \input{d/m}",
        r"\usepackage{amsmath,d/s}",
        r"\usepackage{outer}",
        r"\documentclass{own}",
    ],
)
def test_the_model_sees_a_definition_however_its_file_is_included(command):
    files = {
        "d/m.tex": THIN,
        "d/s.sty": THIN,
        "outer.sty": r"\RequirePackage{d/s}",
        "own.cls": r"\input{d/m}",
    }
    assert THIN in statement(command + "\nLet $n$ be \\thin.", files)


@pytest.mark.parametrize(
    "text",
    [
        "% \\input{gone}\nProve it.",
        r"\verb|\input{gone}| Prove it.",
        "\\begin{verbatim}\n\\input{gone}\n\\end{verbatim}",
        r"\iffalse \ifx a b \fi \input{gone} \fi Prove it.",
        r"\input{xy}\input amssym.def Prove it.",
        r"\InputIfFileExists{gone}{}{} Prove it.",
        r"\newcommand{\unused}{\input{gone}} Prove it.",
        document("Prove it.", r"\usepackage{amsmath}") + r"\input{gone}",
        "Use `\\input{gone}` here.",
    ],
)
def test_a_statement_that_includes_nothing_of_the_project_is_untouched(text):
    assert statement(text) == text


def test_inclusion_keeps_tex_s_words_and_paragraphs():
    files = {"a.tex": "x % note", "b.tex": "y\n\\endinput z\nnot read \\input{gone}"}
    assert statement("\\noindent\\input{a} w\n\\input{b}\nv", files) == "\\noindent%\nx % note\n w\ny\n z\nv"


def test_paths_are_relative_to_the_main_file_except_under_import():
    files = {"d/a.tex": r"\input{b}", "b.tex": "top", "d/b.tex": "below"}
    assert statement("\\input{d/a}\n\\import{d/}{a}", files).split() == ["top", "below"]


def test_includeonly_leaves_the_others_out():
    text = statement(r"\includeonly{a}\include{a}\include{b}", {"a.tex": "first", "b.tex": "second"})
    assert ("first" in text, "second" in text) == (True, False)


def test_a_subfile_gives_its_body_and_alone_has_its_main_file_s_preamble():
    sub = "\\documentclass[main]{subfiles}\n\\begin{document}\nIt is \\thin.\n\\end{document}"
    whole = statement(document(r"\subfile{sub}", THIN), {"sub.tex": sub})
    assert (whole.count(r"\begin{document}"), "It is" in whole) == (1, True)
    assert THIN in read_problems(Path("project/sub.tex")).problems[0].latex
    assert [problem.id for problem in read_problems(Path("project")).problems] == ["main"]


def test_of_a_long_class_only_the_definitions_in_use_are_shown():
    own = "\\def\\other{filler}\n" * 2000 + "\\def\\base{30}\n\\newcommand{\\thin}{coprime\n to \\base}\n"
    text = statement(document(r"\thin", kind="own"), {"own.cls": b"% \xe9\n" + own.encode()})
    assert ("coprime\n to" in text, "{30}" in text, "filler" in text) == (True, True, False)


def test_a_statement_shows_the_entries_that_it_cites_and_reads_the_same_when_sent_on():
    files = {"r.bib": "@book{a,\n title={Cited}}\n@book{b,\n title={Other}}", "s.sty": THIN}
    text = statement(r"\usepackage{s} \thin \cite{a} \bibliography{r}", files)
    assert ("Cited" in text, "Other" in text) == (True, False)
    sent = write({"set.json": json.dumps([text])}, "elsewhere") / "set.json"
    assert read_problems(sent).problems[0].latex == text


@pytest.mark.parametrize(
    "text", [r"\input{gone}", r"\include{gone}", r"\usepackage{gone}\thin", r"\cite{a}\bibliography{gone}"]
)
def test_a_missing_file_stops_the_reading_and_in_a_contest_leaves_that_problem_out(text):
    folder = write({"a.tex": r"\input{macros}" + text, "b.tex": "Prove it.", "macros.tex": r"\def\x{y}"})
    with pytest.raises(InputError, match=r"a\.tex.*gone.*missing"):
        read_problems(folder)
    found = read_problems(folder, repair=True)
    assert ([p.id for p in found.problems], "left out" in found.warnings[0]) == (["b"], True)


def test_a_sheet_is_split_with_its_includes_in_place():
    parts = {f"{n}.tex": rf"\begin{{problem}} Prove that {n} is \thin. \end{{problem}}" for n in (2, 3)}
    sheet = document("\\input{2}\n\\input{3}", r"\usepackage{macros}")
    folder = write({"sheet.tex": sheet, "macros.sty": THIN, **parts})
    first, second = read_problems(folder, InputSettings(split=True)).problems
    assert (THIN in first.latex, THIN in second.latex, "that 3" in first.latex) == (True, True, False)


def test_biblatex_need_not_be_installed():
    text = r"\usepackage{biblatex}\addbibresource{r.bib} By \parencite{a}."
    assert "Cited" in statement(text, {"r.bib": "@book{a,\n title={Cited}}"})


def test_an_included_file_is_no_problem_of_its_own():
    files = {"p1.tex": r"\input{macros}\input{d/x}\thin", "macros.tex": THIN, "d/x.tex": "x", "more.tex": "y"}
    found = read_problems(write({**files, "p2.json": json.dumps(["50% \n\\input{more}"])}))
    assert ([problem.id for problem in found.problems], found.warnings) == (["p1", "p2"], ())


@pytest.mark.parametrize("name", ["../secret", "ABSOLUTE", "link", "linked/secret", ".env"])
def test_nothing_outside_the_project_is_read(name):
    secret = write({"secret.tex": "canary"}, ".").resolve() / "secret.tex"
    folder = write({".env": "canary"})
    (folder / "link.tex").symlink_to(secret)
    (folder / "linked").symlink_to(secret.parent)
    with pytest.raises(InputError, match=r"outside the project|hidden"):
        statement(rf"\input{{{name.replace('ABSOLUTE', str(secret))}}}")


def test_the_message_s_cure_widens_the_project():
    lemma = (
        write({"sections/lemma.tex": r"\input{../macros}\thin", "macros.tex": THIN}) / "sections/lemma.tex"
    )
    with pytest.raises(InputError, match=r"\.qedflow-project"):
        read_problems(lemma)
    write({".qedflow-project": ""})
    assert THIN in read_problems(lemma).problems[0].latex


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"0.tex": r"\input{1}", "1.tex": r"\input{0}"}, "circle"),
        ({f"{n}.tex": rf"\input{{{n + 1}}}" for n in range(30)}, "15 levels"),
        ({f"{n}.tex": rf"\input{{{n + 1}}}" * 9 * (n < 9) for n in range(10)}, "1,000 inclusions"),
        ({"0.tex": r"\input{1}" * 9, "1.tex": "x" * 900_000}, "5,000,000 characters"),
    ],
)
def test_cycles_and_bombs_are_refused(files, words):
    with pytest.raises(InputError, match=words):
        statement(r"\input{0}", files)


PAPER = {
    "p/ms.tex": document(r"\input{s/a}"),
    "p/s/a.tex": "Proof.",
    "p/fig.tex": document("", kind="standalone"),
}


@pytest.mark.parametrize(
    ("name", "data", "id_"),
    [
        ("paper.tar.gz", tarred(PAPER), "paper"),
        ("2401.01234v2", tarred(PAPER), "2401.01234v2"),
        ("paper.zip", zipped(PAPER), "paper"),
        ("paper", gzip.compress(document("Proof.").encode()), "paper"),
    ],
    ids=["tar", "arxiv", "zip", "gzip"],
)
def test_an_archive_is_read_from_its_main_file(name, data, id_):
    (problem,) = read_problems(write({name: data}) / name).problems
    assert (problem.id, problem.latex) == (id_, document("Proof."))


@pytest.mark.parametrize(
    ("name", "readme"),
    [
        ("00README.XXX", "b.tex toplevelfile\n"),
        ("00README", "a.tex ignore\n"),
        ("00README.json", '{"sources": [{"filename": "b.tex", "usage": "toplevel"}]}'),
    ],
)
def test_several_main_files_are_named_unless_a_readme_chooses(name, readme):
    folder = write({"a.tex": document("A"), "b.tex": document("B")})
    with pytest.raises(InputError, match=r"several main files \('a.tex', 'b.tex'\)"):
        read_source(folder, 1000)
    assert read_source(write({name: readme}), 1000).text == document("B")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tarred({"../escaped.tex": "x"}), "outside"),
        (lambda: zipped({"/escaped.tex": "x"}), "outside"),
        (lambda: tarred({"a.tex": r"\input{../x}"}), "outside the archive"),
        (lambda: zipped({f"{n}/": "" for n in range(2001)}), "2,000 files"),
        (lambda: gzip.compress(bytes(2**20)) * 2000, "100 MB"),
        (lambda: tarred(PAPER)[:60], "cannot be unpacked"),
    ],
)
def test_a_bad_archive_is_refused(make, words):
    with pytest.raises(InputError, match=words):
        read_source(write({"paper": make()}) / "paper", 1000)


def test_undefined_macros_are_named_and_standard_ones_are_not():
    text = (
        r"\DeclareMathOperator{\rk}{rk} \let\e\varepsilon % \hidden"
        "\n"
        r"$\rk\e \Hom(\mathbb{R}, \mathscr F) \leqslant \binom nk "
        r"\coloneqq \xrightarrow{\operatorname{a}} \\b \eps$"
    )
    (warning,) = read_problems(write({"p.tex": text}) / "p.tex").warnings
    assert r": \Hom, \eps. " in warning


def test_a_reference_to_the_paper_that_a_lemma_came_from_is_named():
    text = (
        r"\newcommand{\see}[1]{\ref{#1}} \label{here} \begin{lemma}[label=option] % \ref{hidden}"
        "\n"
        r"\label{a,b} \ref{a,b} By \ref{thm:main}, \eqref{here}, \ref{option} and \cref{here, eq:3}."
    )
    (warning,) = read_problems(write({"p.tex": text}) / "p.tex").warnings
    assert "not in the statement: thm:main, eq:3. " in warning


def test_answers_and_references_are_graded_with_what_they_include():
    problems = write({"set.json": json.dumps({"problems": {"p1": "One.", "p2": "Two."}})}, ".") / "set.json"
    files = {
        "p1.tex": r"\input{part}",
        "part.tex": "first",
        "p2/m.tex": document(r"\input{x}"),
        "p2/x.tex": "second",
    }
    folder = write(files)
    found = read_papers(folder, problems)
    references = read_references(folder, [Problem(id=id_, latex="", stem=id_) for id_ in ("p1", "p2")])
    assert [paper.text for paper in found.papers] == [*references.values()] == ["first\n", document("second")]
    assert found.notes == ()
