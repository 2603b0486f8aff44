import pytest

from shiftzoo.report.tables import Table


def test_text_columns_are_aligned_by_display_width():
    table = Table(["class", "rows"], [["犬", "1"], ["giraffe", ""]])
    assert table.to_text().splitlines() == ["class    rows", "犬       1", "giraffe"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[red]x[/red]", "[red]x[/red]"),
        ("[/closed]", "[/closed]"),
        (":dog:", ":dog:"),
        ("\x1b[31m\t", r"\x1b[31m\t"),
        ("two\nlines", "two lines"),
        ("two\u2028lines", "two lines"),
    ],
)
def test_text_cells_are_literal_and_on_one_line(cell, expected):
    assert Table([cell], [[cell]]).to_text() == f"{expected}\n{expected}"


@pytest.mark.parametrize("terminal_type", ["xterm-256color", "dumb"])
def test_wide_table_is_not_wrapped_truncated_or_styled(terminal_type, monkeypatch):
    monkeypatch.setenv("TERM", terminal_type)
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    cell = " ".join(["word"] * 500)
    table = Table([cell, "b"], [[cell, "c"]])
    assert table.to_text() == f"{cell}  b\n{cell}  c"
    assert table.to_markdown().endswith(f"| {cell} | c |")


def test_markdown_cells_are_escaped():
    table = Table(["a|b", "c"], [["*x*", "<i>"]])
    assert table.to_markdown().splitlines() == [r"| a\|b  | c     |", "|-------|-------|", r"| \*x\* | \<i\> |"]


def test_latex_cells_are_escaped_and_column_titles_may_repeat():
    table = Table(["mean", "mean", "a_b"], [["[1]", "5.0 ± 0.1", "\\&" + "x" * 100]])
    assert table.to_latex().splitlines() == [
        r"\begin{tabular}{lll}",
        r"\toprule",
        r"mean & mean & a\_b \\",
        r"\midrule",
        r"{[}1{]} & 5.0 $\pm$ 0.1 & \textbackslash{}\&" + "x" * 100 + r" \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
