"""Validation of keyword arguments that take one of several values."""

import pytest

from shiftzoo.runtime.errors import ShiftzooError, require_option


def test_require_option_accepts_listed_value():
    require_option("tune", "off", ("auto", "on", "off"))


def test_require_option_names_keyword_value_and_choices():
    with pytest.raises(ShiftzooError) as raised:
        require_option("tune", "always", ("auto", "on", "off"))
    assert str(raised.value) == "`tune='always'` is not valid. Choose from: auto, on, off."
