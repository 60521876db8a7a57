"""Black-box search beside other optimisers."""
