"""The separability of the training domains."""

from helpers import make_shifted_features, make_shortcut_features

import shiftzoo


def test_separability_is_high_only_for_shifted_domains():
    assert shiftzoo.fit(**make_shifted_features().fit_kwargs).results.separability > 0.8
    assert shiftzoo.fit(**make_shortcut_features().fit_kwargs, test_domain="new").results.separability < 0.15
