import re

import pytest
from console import NARROW, served
from written_run import MARKUP, Run

from qedflow.cli.report import report
from qedflow.core.frozen import sha256
from qedflow.core.gate.checks import Check
from qedflow.core.gate.findings import Finding
from qedflow.core.gate.ledger import Adjudication, Vote
from qedflow.core.gate.quotations import located
from qedflow.core.search.drafts import Draft
from qedflow.reports.page.drawings import drawing_of, read_pages

FIRST, SECOND = "Every bounded sequence converges", r"\sum_{k=1}^n k^2 \not= 77n"
TEX = rf"""\documentclass{{article}}
\newcommand{{\R}}{{\mathbb{{R}}}}
\begin{{document}}
We begin with a remark on notation. {FIRST}, as the reader knows.
\newpage
The second page opens with an estimate:
\[ {SECOND} \]
and that finishes the whole argument.
\end{{document}}
"""


def objected_to(run, tex, quotes, *, compiles=True):
    """A withheld draft. Its first finding is confirmed."""
    name = sha256(tex)
    findings = [
        located(Finding(kind="k", severity="major", id=f"F{n}", quote=quote, message=said), tex)
        for n, (quote, said) in enumerate(quotes.items())
    ]
    votes = [Vote(disposition="confirmed", reason="Take the alternating signs.")]
    run.add(
        Draft(key="r1/compile", sha256=name, compiles=compiles, pages=2),
        Check(
            key="r1/review", sha256=name, role="review", model="m1", verdict="has_errors", findings=findings
        ),
        Adjudication(key="r1/heard", sha256=name, finding=findings[0], votes=votes, disposition="confirmed"),
        texts=[tex],
    )
    return f"/r/out/p/p/draft/{name}"


def highlighted(html, tex):
    """The printed letters under the marks of each page."""
    sheets = html.split('<section class="sheet"')[1:]
    found = []
    for sheet, page in zip(sheets, read_pages(drawing_of(sha256(tex))), strict=True):
        marks = re.findall(r'<rect [^>]*x="(\d+)" y="(\d+)" width="(\d+)" height="(\d+)"', sheet)
        boxes = [tuple(map(int, mark)) for mark in marks]
        found.append(
            "".join(
                letter
                for letter, (left, top, right, bottom) in zip(page.letters, page.boxes, strict=True)
                if any(x <= left and right <= x + w and y <= top and bottom <= y + h for x, y, w, h in boxes)
            )
        )
    return found


def test_a_draft_that_does_not_compile_shows_its_source_with_the_passage_marked(tmp_path):
    run = Run(tmp_path)
    address = objected_to(run, f"{MARKUP}\n{FIRST}.\nThe end.", {FIRST: MARKUP}, compiles=False)
    with served(run.folder.root) as console:
        html = console.get(address).text
        assert console.get(f"{address}/page/1.png").status_code == 404
        assert console.get(f"{address}0").status_code == 404
    assert "since it does not compile" in html
    assert f'<pre class="quoted fault">{FIRST}.\n</pre>' in html
    assert "<img" not in html


@pytest.mark.slow
def test_a_withheld_draft_shows_as_pages_with_each_finding_beside_its_passage(tmp_path):
    run = Run(tmp_path)
    address = objected_to(run, TEX, {FIRST: r"False in $\R$.", SECOND: MARKUP, "": "Too short."})
    report(run.folder.root)
    files = set(run.folder.root.rglob("*"))
    with served(run.folder.root) as console, console.page(address) as page:
        first, second = highlighted(console.get(address).text, TEX)
        assert (first, sorted(second)) == (
            "everyboundedsequenceconverges",
            sorted("nxk1k277n"),
        )  # x is the sum sign.
        assert console.get(f"{address}/page/2.png").content.startswith(b"\x89PNG")
        assert console.get(f"{address}/pdf").content.startswith(b"%PDF")
        note, mark = page.locator("#draft-f-F0"), page.locator("#draft-page1 rect").first
        assert "Raised by review (m1), as F0. Status: confirmed as a flaw." in note.inner_text()
        note.locator(".formula > svg").wait_for()
        assert note.bounding_box()["y"] == pytest.approx(mark.bounding_box()["y"], abs=5)
        assert note.bounding_box()["x"] > mark.bounding_box()["x"] + mark.bounding_box()["width"]
        assert MARKUP in page.locator("#draft-page2 .remark").inner_text()
        assert "Too short." in page.locator(".unplaced").inner_text()
        page.set_viewport_size(NARROW)
        assert 0 < note.bounding_box()["y"] - mark.bounding_box()["y"] < 40
        assert page.evaluate("document.documentElement.scrollWidth") <= NARROW["width"]
        assert set(run.folder.root.rglob("*")) == files

        page.goto(run.folder.report.as_uri())
        page.click("details.draft > summary")
        page.locator(".sheet .remark").first.wait_for()
        assert page.locator(".sheet image[href^='data:image/png']").count() == 2
    assert 'class="pages"' not in run.render(pages=100)


@pytest.mark.slow
def test_findings_show_before_tex_has_run_and_the_pages_or_the_cause_follow(tmp_path):
    run, tex = Run(tmp_path), TEX.replace("notation", "what comes first")
    address = objected_to(run, tex, {FIRST: "False."})
    with served(run.folder.root) as console:
        html = console.get(address).text
        assert drawing_of(sha256(tex)) is None
        assert "False." in html
        assert "what comes first" in html
        with console.page(address) as page:
            page.locator("#draft-page1 #draft-f-F0").wait_for()
            assert page.locator("#typesetting, .source").count() == 0
            broken = objected_to(Run(tmp_path / "b"), tex.replace("newpage", "nosuch"), {FIRST: "False."})
            with served(tmp_path / "b/out") as other:
                other.log_in(page, broken)
                assert "it does not compile here" in page.locator("#not-drawn").inner_text()
                assert 'id="awaited"' not in other.get(broken).text


@pytest.mark.slow
def test_passages_of_a_real_manuscript_are_found_on_its_pages(tmp_path, public_data):
    tex = min(public_data.glob("batch-2/batch-2-raw-outputs/*/Output/*.tex")).read_text()
    sentences = re.findall(r"(?<= )(?:[a-z]{2,} ){6}[a-z]+(?= )", tex.partition(r"\begin{document}")[2])
    quotes = [words for words in sentences if tex.count(words) == 1][::3][:12]
    run = Run(tmp_path)
    address = objected_to(run, tex, dict.fromkeys(quotes, "Why?"))
    with served(run.folder.root) as console:
        marked = "".join(highlighted(console.get(f"{address}?typeset").text, tex))
    assert len(quotes) > 3
    assert [words for words in quotes if words.replace(" ", "") not in marked] == []
    assert len(marked) < 1.1 * sum(len(words.replace(" ", "")) for words in quotes)
