"""Escaping of CSV cells that a spreadsheet would evaluate as formulas."""

from hypothesis import given
from hypothesis import strategies as st

from shiftzoo.runtime.files import escape_cell, unescape_cell


@given(st.text("'=+-@\t1.a", max_size=4))
def test_escape_cell_is_reversible_and_disables_formulas(text):
    assert unescape_cell(escape_cell(text)) == text
    assert not escape_cell(text).startswith(("=", "@"))
