"""Listing and pruning of the cache."""

from helpers import run_cli

import shiftzoo


def test_cache_command_lists_and_prunes_only_cache_entries(images, zoo, cache):
    shiftzoo.profile(images, zoo=zoo)
    (cache / "unrelated").mkdir()

    prune_output = run_cli("cache", "--prune", "--older-than", 1).stdout
    list_output = run_cli("cache").stdout
    assert "conv (" in prune_output + list_output

    run_cli("cache", "--prune", "--matching", "conv")
    assert "conv (" not in run_cli("cache").stdout
    assert "vit (" in run_cli("cache").stdout

    run_cli("cache", "--prune")
    assert [path.name for path in cache.iterdir()] == ["unrelated"]
