import json
import os
import re
import threading
from pathlib import Path

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from qedflow.cli.problems import problems
from qedflow.core.config.toml_file import read_toml
from qedflow.core.errors import ConfigError, InputError
from qedflow.core.problems.problem import stems_for
from qedflow.core.problems.reader import read_problems
from qedflow.core.text import decode, decode_in_pieces, read_text
from qedflow.prompts.library import Prompts

A, B = "Is $\\frac{é}{2}$ “small”?\nSay why.", "Show $x \\neq y$."
PAIR = [{"id": "1", "latex": A}, {"id": "2", "latex": B}]
WIDE = ["utf-16", "utf-32"]


def write(content, name="in.json"):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, **options):
    return [(p.id, p.latex) for p in read_problems(path, **options).problems]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_encoding_and_line_ending_reads_the_same(encoding, newline):
    assert decode(("\ufeff" + A).replace("\n", newline).encode(encoding), "x") == A


@pytest.mark.parametrize("repair", [False, True])
@pytest.mark.parametrize("name", ["in.tex", "in.json", "in.csv"])
@pytest.mark.parametrize(
    ("data", "place"),
    [
        ("Show\rthat x ≤ y".encode("mac_roman"), "line 2, column 8"),
        ("Let\r\nx² be".encode("cp1252"), "line 2, column 2"),
        ("\ufeffHölder".encode() + b"\x92s", "line 1, column 7"),
        ("x≤y".encode("utf-16-le"), "line 1, column 2"),
        ("x≤y".encode("utf-32-be"), "line 1, column 1"),
    ],
)
def test_another_encoding_is_never_guessed_at(data, place, name, repair):
    with pytest.raises(InputError, match=f"{name}, {place}: .* Save it again as UTF-8"):
        read_problems(write(data, name), repair=repair)


def test_settings_and_prompts_are_decoded_as_problems_are():
    with pytest.raises(ConfigError, match=r"in\.toml, line 1, column 6: .* as UTF-8"):
        read_toml(write("# Café".encode("cp1252"), "in.toml"))
    write("x ≤ y".encode("utf-16"), "prompts/worker.j2")
    assert Prompts(Path("prompts")).render("worker") == "x ≤ y"
    write("x ≤ y".encode("mac_roman"), "prompts/worker.j2")
    with pytest.raises(ConfigError, match=r"worker\.j2, line 1, column 3: .* as UTF-8"):
        Prompts(Path("prompts"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"%PDF-1.5", "is a PDF"),
        (b"PK\x03\x04", "Office document"),
        (bytes(range(100)), "binary"),
        (bytes(100), "binary"),
        ("Докажите".encode("cp1251"), "not UTF-8"),
        ("abc".encode("utf-16")[:-1], "damaged"),
        (b"x" * 101, "limit of 100 bytes"),
    ],
)
def test_a_file_that_is_not_readable_text_is_refused_by_cause(data, cause):
    with pytest.raises(InputError, match=f"in.tex.*{cause}"):
        read_text(write(data, "in.tex"), 100)


def test_a_missing_file_is_named():
    with pytest.raises(InputError, match=r"gone\.json does not exist"):
        read_problems(Path("gone.json"))


@pytest.mark.parametrize(
    "content",
    [
        {"note": "extra", "problems": [{**p, "source": "extra"} for p in PAIR]},
        PAIR,
        "\n\n".join(map(json.dumps, PAIR)) + "\n",
        "\n".join(json.dumps(p, indent=2) for p in PAIR),
        {"Problems": [{"ID": 1, "LaTeX": A}, {" Id": 2, "LATEX ": B}]},
        [{"problem_id": 1, "Problem Statement": A}, {"problem": 2, "statement": B}],
        {"problems": {"1": A, "2": {"latex": B}}},
        [{"id": 1, "latex": A.split("\n")}, {"id": 2, "problem": B}],
        json.dumps(PAIR).replace("\\nS", "\\r\\nS"),
        json.dumps(PAIR).replace("\\nS", "\nS"),
    ],
)
@pytest.mark.parametrize("name", ["in.json", "in.json.txt"])
def test_every_shape_reads_the_same(content, name):
    found = read_problems(write(content, name))
    assert [(p.id, p.latex, p.stem) for p in found.problems] == [("1", A, "1"), ("2", B, "2")]
    assert found.warnings == ()


def test_problems_without_ids_are_named_by_position_or_file():
    assert read(write([A, {"id": "prob-001", "latex": B}])) == [("prob-001-2", A), ("prob-001", B)]
    assert read(write({"latex": A}, "lemma.json")) == [("lemma", A)]
    assert read(write(f" {A}\n", "lemma.TEX")) == [("lemma", f" {A}\n")]


def test_a_numeric_id_keeps_its_spelling():
    assert read(write('[{"id": 1.1, "latex": "a"}, {"id": 1.10, "latex": "b"}]')) == [
        ("1.1", "a"),
        ("1.10", "b"),
    ]


def test_a_second_statement_key_is_not_dropped_in_silence():
    found = read_problems(write({"problem": "Let G be a group.", "question": "Is it abelian?"}))
    assert "'question' was ignored" in found.warnings[0]


def test_a_folder_is_read_in_natural_order_without_its_litter():
    for name in [
        "p10.md",
        "P2.tex",
        "p1.txt",
        ".p1.txt",
        "p1.txt~",
        "~$p.txt",
        "P2.aux",
        "README.md",
        "a.pdf",
    ]:
        write(name, f"set/{name}")
    found = read_problems(Path("set"))
    assert [p.latex for p in found.problems] == ["p1.txt", "P2.tex", "p10.md"]
    assert found.warnings == ("set: not read as problems: 'a.pdf', 'README.md'.",)


def test_repair_goes_on_past_a_folders_unreadable_files():
    write(A, "set/a.tex")
    write(b"%PDF-1.5", "set/b.tex")
    write(B, os.fsdecode(b"set/c\xff.tex"))
    with pytest.raises(InputError, match="is a PDF"):
        read_problems(Path("set"))
    assert read(Path("set"), repair=True) == [("a", A), ("c\ufffd", B)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ('{"id": "x", "latex": " \\n"}', "line 2, problem 2 .'x'.: the statement is empty"),
        ('{"id": "x", "latex": null}', "the statement is empty"),
        ('{"id": "x", "latex": {"a": 1}}', "not a string"),
        ('{"id": "x", "ltx": "a"}', "no statement was found .its keys: 'id', 'ltx'"),
        ('{"id": "x", "latex": "cut', "line 2, column 22: not valid JSON"),
        ("```", "Markdown code fence"),
        ("{“id”: “x”}", "straight double quote"),
        (json.dumps({"id": "x", "latex": "x" * 200_001}), "limit of 200,000"),
        ('{"a":' * 20_000, "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_faulty_problem_is_named_and_repair_keeps_the_rest(fault, message):
    path = write("\n".join([json.dumps(PAIR[0]), fault, json.dumps(PAIR[1])]), "in.jsonl")
    with pytest.raises(InputError, match=f"in.jsonl.*{message}"):
        read_problems(path)
    assert read(path, repair=True) == [("1", A), ("2", B)]
    assert re.search(message, read_problems(path, repair=True).warnings[0])


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.replace("}]}", "},]}"),
        lambda text: text.replace("}]}", '}, {"id": "3", "latex": "cut sh'),
        lambda text: text.replace("}, {", "} {"),
        lambda text: f"```json\n{text}\n```",
    ],
)
def test_repair_recovers_whole_problems_from_broken_json(damage):
    path = write(damage(json.dumps({"problems": PAIR})))
    with pytest.raises(InputError, match="line 1, column"):
        read_problems(path)
    assert read(path, repair=True) == [("1", A), ("2", B)]


def test_duplicate_ids_are_refused_or_renamed_around_the_others():
    path = write([{"id": id_, "latex": latex} for id_, latex in [("dup", "a"), ("dup", "b"), ("dup-2", "c")]])
    with pytest.raises(InputError, match=r"problem 2.*duplicate id 'dup'.*problem 1"):
        read_problems(path)
    assert read(path, repair=True) == [("dup", "a"), ("dup-3", "b"), ("dup-2", "c")]


def test_a_repeated_key_does_not_lose_a_problem_in_silence():
    with pytest.raises(InputError, match="given twice"):
        read_problems(write('[{"id": "a", "latex": "x", "id": "b", "latex": "y"}]'))


@pytest.mark.parametrize(
    "latex",
    [
        r"Show $\frac{1}{2} < 1$.",
        r"Let $\beta > 0$.",
        r"Let \theta be small.",
        r"$A \times B$",
        r"$\text{if } x$",
        r"$f: A \to B$",
        r"$\rho > 0$",
        r"$M^{\rm gp}$",
        r"$\nabla f = 0$",
        r"$a \neq b$",
        r"Show x \neq 0.",
        r"$a \ne b$",
        r"Let $\nu$ be a measure.",
        r"$a + \nu$",
        r"$a+\nu$",
        r"$2\nu = 1$",
        r"$f(x, \nu)$",
        r"$x\ne y$",
        r"$$p = \neg q$$",
        r"Let \nu be a measure.",
        r"Show that $\res(f) = 0$.",
        r"$f(\num) = x_\tot$",
        r"Let $\alpha > 0$.",
        r"$\underline{x} \in \left( a + \nu \right)$",
        r"\begin{align} \alpha \\ \tau \end{align} H\"older",
        r"\[ \langle x, y \rangle \]",
        r"\[ x \mbox{ as $n\to\infty$} \relax \]",
        r"{\em a\/}\thinspace b",
        "\\begin{equation}\nu^2 \\le 1,\\quad u \\ne v\\end{equation}",
    ],
)
def test_swallowed_backslashes_are_refused_or_put_back(latex):
    path = write(f'[{json.dumps(PAIR[0])}, {{"id": "p", "latex": "{latex}"}}]')
    with pytest.raises(InputError, match=r"in\.json, problem 2 \('p'\): the backslash.*doubled"):
        read_problems(path)
    assert read(path, repair=True) == [("1", A), ("p", latex)]


def test_one_single_backslash_among_doubled_ones_is_put_back_alone():
    path = write(r'["$\\frac{\alpha}{2}$ \\\\ and\nthen \"a\" b"]')
    assert read(path, repair=True) == [("in", '$\\frac{\\alpha}{2}$ \\\\ and\nthen "a" b')]


@pytest.mark.parametrize(
    "latex",
    [
        "Take\nu and\ne.g. this,\ni.e. that, as in\neq. (3) and\neq 4.",
        "Steps:\n\tan integer\n\to(1) terms\n\text. points\n\top. cit.",
        "The\nmid-point\texists,\tan\tau pair.",
        "$$\nu(x) = 1\n$$ and $$\ne^x = 2$$",
        "\\[\n\tan + b\n\to(1)\n\\] and $a +\nu$",
        "$a +\nu$ or $b +\ni$",
        "It costs $5 for\nu and $6.",
        "Page one.\n\fPage two.",
    ],
)
def test_ordinary_newlines_and_tabs_raise_no_alarm(latex):
    assert read(write([latex])) == [("in", latex)]


@pytest.mark.parametrize(
    "name", ["batch-3/input.json", "batch-2/batch-2-raw-outputs/Batch2Problems/problems.json"]
)
def test_real_statements_pass_untouched(public_data, name):
    given = json.loads((public_data / name).read_text())["problems"]
    assert read(public_data / name) == [(p["id"], p["latex"]) for p in given]


def test_the_examples_read_cleanly():
    found = read_problems(Path(__file__).parents[2] / "examples" / "problems.json")
    assert (len(found.problems), found.warnings) == (3, ())


def test_nuls_and_lone_surrogates_are_refused_or_taken_out():
    path = write([{"id": "a\0", "latex": "b\0c\ud800"}])
    with pytest.raises(InputError, match=r"U\+0000"):
        read_problems(path)
    assert read(path, repair=True) == [("a", "bc\ufffd")]


@pytest.mark.parametrize("repair", [False, True])
def test_a_set_is_read_up_to_its_limits_and_no_further(repair):
    assert len(read(write(["x"] * 999 + ["x" * 200_000]), repair=repair)) == 1000
    for content, message in [
        (["x"] * 1001, "1,000 problems"),
        (b" " * 21_000_000, "20 MB"),
        ([], "no problems"),
    ]:
        with pytest.raises(InputError, match=message):
            read_problems(write(content), repair=repair)


def test_unsafe_ids_get_safe_stems_that_do_not_depend_on_the_rest():
    unsafe = ["../x", "a/b", "a\\b", "results", "Report", "progress", "state", "drafts", "token_usage"]
    unsafe += ["CON", "nul.1", ".hidden", "-x", "x.", "x" * 5000, "定理", "a b"]
    stems = [p.stem for p in read_problems(write([{"id": id_, "latex": "x"} for id_ in unsafe])).problems]
    assert all(re.fullmatch(r"\w[\w-]{0,40}-[0-9a-f]{8}", stem, re.ASCII) for stem in stems)
    assert stems == [stems_for([id_])[0] for id_ in unsafe]
    assert stems_for(["P1", "1.2", "a_b"]) == ["P1", "1.2", "a_b"]


@given(st.lists(st.text("aA", min_size=1) | st.text("aAbB./- é定İ\n", min_size=1), unique=True))
def test_stems_are_distinct_in_any_case_and_in_any_order(ids):
    ids = list(dict.fromkeys([*ids, *stems_for(ids)]))
    stems = stems_for(ids)
    assert len({stem.lower() for stem in stems}) == len(ids)
    assert all(re.fullmatch(r"\w[\w.-]{0,63}", stem, re.ASCII) for stem in stems)
    assert stems_for(ids[::-1]) == stems[::-1]


PIECES = ["\\frac", "\\nu", "\\\\", "\\to", "$", '"', "{", "\n", "\t", " ", "the ", "Let ", "é", "𝔽"]


@given(
    st.lists(st.lists(st.sampled_from(PIECES)).map(lambda parts: "Show " + "".join(parts)), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", *WIDE]),
    st.booleans(),
)
def test_correctly_written_statements_come_back_unchanged(statements, encoding, as_lines):
    items = [{"id": n, "latex": latex} for n, latex in enumerate(statements)]
    lines = "\r\n".join(json.dumps(item, ensure_ascii=False) for item in items)
    path = write((lines if as_lines else json.dumps({"problems": items}, indent=1)).encode(encoding))
    assert read(path) == [(str(n), latex) for n, latex in enumerate(statements)]


@given(st.integers(0, 150), st.integers(0, 5), st.text(st.characters(codec="utf-8"), max_size=2))
def test_damage_to_one_problem_never_costs_another_under_repair(start, length, noise):
    line = json.dumps({"id": "x", "latex": A * 3}).encode()
    damaged = line[:start] + noise.encode() + line[start + length :]
    path = write(b"\n".join([json.dumps(PAIR[0]).encode(), damaged, json.dumps(PAIR[1]).encode()]))
    assert {("1", A), ("2", B)} <= set(read(path, repair=True))


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("in.csv", 'My set;;\r\n\r\nID;Problem statement;Notes\r\n1;"{}";x\r\n;;\r\n2;{};\r\n', "utf-8"),
        ("in.csv", 'sep=,\nproblem,latex\n1,"{}"\n2,{}\n', "utf-8-sig"),
        ("in.txt", 'id\tlatex\r\n1\t"{}"\r\n2\t{}\r\n', "utf-16"),
    ],
)
def test_a_spreadsheet_gives_a_problem_a_row(name, text, encoding):
    assert read(write(text.format(A, B).encode(encoding), name)) == [("1", A), ("2", B)]


def test_a_single_column_of_statements_is_numbered():
    assert read(write('Question\n"a, b"\nc; d\n', "in.csv")) == [("prob-001", "a, b"), ("prob-002", "c; d")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("p1,Prove it.\n", "no header"),
        ("id,latex\np1,Let a, b be odd.\n", "row 2 has more cells"),
        ("id,latex,notes\np1,Let a, b be odd.,\n", "row 2: it has more cells"),
        ('id,latex\np1,"Let a\n', "row 2 is not valid CSV"),
        ("id,latex\np1,#NAME?\n", "formula error"),
        ("id,latex" + ",a" * 200, "over 200 cells"),
        (b"PK\x03\x04", "as CSV UTF-8"),
    ],
    ids=["header", "comma", "comma before notes", "quote", "formula", "columns", "workbook"],
)
def test_a_sheet_that_may_be_misread_is_refused(content, words):
    with pytest.raises(InputError, match=words):
        read(write(content, "in.csv"))


def test_a_pipe_without_a_writer_is_not_waited_on_for_ever(monkeypatch):
    monkeypatch.setattr("qedflow.core.text._PIPE_SECONDS", 0.01)
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="nothing was written"):
        read(Path("pipe"))
    reader, writer = os.pipe()
    slow = threading.Timer(0.1, lambda: (os.write(writer, B.encode()), os.close(writer)))
    slow.start()
    assert read_text(Path(f"/dev/fd/{reader}"), 100) == B
    slow.join()
    os.close(reader)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8", "utf-16"])
def test_text_decoded_in_pieces_is_the_same_text(encoding, monkeypatch):
    monkeypatch.setattr("qedflow.core.text._PIECE", 7)
    pieces = list(decode_in_pieces(f"{A}\n{A}".encode(encoding), "x"))
    assert ("".join(pieces), len(pieces)) == (f"{A}\n{A}", 1 if encoding == "utf-16" else 4)


def test_a_stray_byte_in_a_later_piece_is_placed_in_the_whole_text(monkeypatch):
    monkeypatch.setattr("qedflow.core.text._PIECE", 7)
    with pytest.raises(InputError, match="line 10, column 2"):
        list(decode_in_pieces(b"a line\n" * 9 + b"x\xb2", "x"))


def test_a_toml_key_too_deep_to_parse_quickly_is_refused():
    with pytest.raises(ConfigError, match="too deeply nested"):
        read_toml(write("a." * 200 + "a = 1", "in.toml"))


def run_command(*arguments):
    app = typer.Typer()
    app.command()(problems)
    return CliRunner().invoke(app, arguments)


def test_the_command_keeps_warnings_out_of_its_json():
    write([*PAIR, {"id": "3", "latex": ""}])
    assert isinstance(run_command("in.json", "--json").exception, InputError)
    result = run_command("in.json", "--contest", "--json")
    assert json.loads(result.stdout) == PAIR
    assert "the statement is empty" in result.stderr


def test_the_table_shows_markup_and_escapes_as_text():
    write([{"id": "[/b]\x1b[2J", "latex": ":smile: [red]x"}])
    shown = run_command("in.json").stdout
    assert "[/b]\\x1b[2J" in shown
    assert ":smile: [red]x" in shown


def test_the_table_shows_the_statement_and_not_the_macro_file_before_it():
    macros = r"\usepackage{amsthm} \newtheorem{lemma}{Lemma} \newcommand{\R}{\mathbb{R}} % A note."
    write([{"id": "p", "latex": macros + "\nIs it so?"}])
    assert run_command("in.json").stdout.splitlines()[1].split()[3:] == ["Is", "it", "so?"]


def test_the_table_keeps_a_percentage():
    write([{"id": "p", "latex": "Are 50% even? % A note."}])
    assert run_command("in.json").stdout.splitlines()[1].split()[3:] == ["Are", "50%", "even?"]
