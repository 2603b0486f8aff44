"""Everything about a new site: sampling its rows, adapting a run to it, evaluating the result and detecting drift."""
