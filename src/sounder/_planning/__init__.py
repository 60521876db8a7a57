"""Tree search: the trees, the states that they are grown from, and the test that a search would not cheat."""
