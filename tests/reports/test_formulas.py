import io
import re
from html import unescape

import pytest
from browser import chromium_page
from PIL import Image
from written_run import Run

from qedflow.reports.page.formulas import macros_in, statement, with_formulas

IN_ROWS = """all => all.forEach((e, row) => Object.assign(e.style, {position: 'fixed', left: 0, zIndex: 9,
    top: `${60 * row}px`, width: '400px', height: '60px', fontSize: '36px', background: 'white'}))"""


def to_be_set(html):
    return [unescape(tex) for tex in re.findall(r'data-tex="([^"]*)"', html)]


@pytest.mark.parametrize(
    ("preamble", "text", "tex"),
    [
        (r"\renewcommand{\P}{\mathbb P}", r"So $\P(A)$.", [r"\mathbb P(A)"]),
        (r"\let\Re\relax\DeclareMathOperator{\Re}{Re}", r"\(\Re z\)", [r"\operatorname{Re} z"]),
        (r"\let\le\preceq", r"\[a\le b\]", [r"a\preceq b"]),
        ("%\\def\\le{\\ge}\n", r"$a\le b$", [r"a\le b"]),
        ("", r"It costs $5 and $6, or \$7 and \$8.", []),
        (r"\def\N{2n}", r"$\frac1\N+\binom\N{\N}\N$", [r"\frac1{2n}+\binom{2n}{2n}2n"]),
        ("", r"$\mmlToken{mi}[href='/new']{x}$", []),
        (r"\def\t{\mmlToken}", r"$\t{mi}[style='color:red']{x}$", []),
        ("", r"$\DeclarePairedDelimiters\le<>$", []),
        ("", "$50% of x$", []),
        ("", r"$x \eqref{a}$", []),
        (r"\def\le{<}\def\le{>}", r"$a\le b$", []),
        (r"\let\old\le\def\le{<}", r"$a\old b$", []),
        (r"\def\ne#1.{#1}", r"$a\ne b.$", []),
        (r"\RenewDocumentCommand{\le}{}{<}", r"$a\le b$", []),
        (r"\providecommand{\R}{\mathbb R}", r"$\R$", [r"\mathbb R"]),
        (r"\newcommand{\R}{\mathbb R}\providecommand{\R}{\rho}", r"$\R$", [r"\mathbb R"]),
        (r"\providecommand{\R}{\mathbb R}\providecommand{\R}{\rho}", r"$\R$", [r"\mathbb R"]),
        (r"\providecommand{\le}{<}", r"$a\le b$", []),
        (r"\providecommand{\P}{\mathbb P}", r"$\P(A)$", []),
        (r"\def\v{xy}", r"$\mathbf\v+\operatorname*\v\in\v$", [r"\mathbf{xy}+\operatorname*{xy}\in xy"]),
        (r"\def\v{xy}\let\b\mathbf\def\h{\frac1}", r"$\b\v\v+\h\v$", [r"\mathbf{xy}xy+\frac1{xy}"]),
        (r"\def\v{xy}\def\b#1{\boldsymbol#1}", r"$\b\v$", [r"\boldsymbol{xy}"]),
        (r"\def\Q{\mathbb Q}", r"$\overline\Q$", [r"\overline{\mathbb Q}"]),
        (r"\def\v{xy}", r"$\hat\v$", []),
        (r"\def\f#1{f#1}", r"$\mathbf\f{x}$", []),
        (r"\def\a{\a\a}", r"$\a$", []),
    ],
)
def test_a_formula_is_set_with_the_papers_macros_or_left_as_its_source(preamble, text, tex):
    html = with_formulas(text, macros_in(preamble))
    assert to_be_set(html) == tex
    assert html.striptags() == text


def test_a_statement_uses_its_preamble_and_hides_it():
    html = statement("\\def\\R{\\mathbb R}\\begin{document}Let $x\\in\\R$. % aside\n\\end{document}")
    assert (to_be_set(html), html.striptags()) == ([r"x\in\mathbb R"], r"Let $x\in\R$.")


def test_a_statement_hides_the_macro_file_that_it_begins_with():
    html = statement(r"\usepackage[x]{amsthm}\newtheorem{lemma}{Lemma}[section]\def\R{\mathbb R} Let $\R$.")
    assert (to_be_set(html), html.striptags()) == ([r"\mathbb R"], r"Let $\R$.")


def test_a_statement_reads_as_its_theorem_environments_would_print():
    latex = "\\begin{definition}A.\\end{definition}\n\\begin{lemma}[Key]\\label{l}\n$[0,1]$ is.\n\\end{lemma}"
    assert statement(latex).striptags() == "Definition. A. Lemma (Key). $[0,1]$ is."


def test_a_statement_keeps_a_percentage_and_a_label_that_it_refers_to():
    latex = r"\begin{lemma}\label{a}X.\end{lemma}\begin{lemma}\label{b}50% are.\end{lemma} Prove \ref{b}."
    assert statement(latex).striptags() == r"Lemma. X. Lemma {b}. 50% are. Prove \ref{b}."


def ink(picture, row):
    """The number of dark pixels."""
    return sum(picture.crop((0, 60 * row, 400, 60 * row + 60)).convert("L").histogram()[:155])


@pytest.mark.slow
def test_negations_and_differences_are_visibly_drawn(tmp_path):
    pairs = [(rf"\not{sign}", sign) for sign in (r"\perp", "=", r"\in", r"\equiv", r"\subseteq", r"\mid")]
    pairs += [(r"\dependent", r"\perp"), (r"\nleq", r"\leq"), (r"\centernot\implies", r"\implies")]
    pairs += [(r"\setminus", r"\quad"), (r"\smallsetminus", r"\quad")]
    said = "\n".join(rf"$A {sign} B$" for pair in pairs for sign in pair) + "\n$A \\unheardof B$"
    run = Run(tmp_path)
    run.draft("r1", r"\newcommand{\dependent}{\not\perp} Proof.", said)
    run.render()
    with chromium_page() as page:
        complaints = []
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(run.folder.report.as_uri())
        page.click(".draft summary")
        *formulas, unknown = (page.locator(".finding .formula").nth(n) for n in range(2 * len(pairs) + 1))
        unknown.locator("slot").wait_for(state="attached")
        assert page.locator(".finding .formula > svg").count() == len(formulas)
        assert (unknown.inner_text(), unknown.locator("svg").count()) == (r"$A \unheardof B$", 0)
        page.set_viewport_size({"width": 400, "height": 60 * len(formulas)})
        page.locator(".finding .formula").evaluate_all(IN_ROWS)
        picture = Image.open(io.BytesIO(page.screenshot()))
        inks = [ink(picture, row) for row in range(len(formulas))]
        for pair, negated, plain in zip(pairs, inks[::2], inks[1::2], strict=True):
            assert negated > plain + 25, pair
        assert complaints == []
