"""This version's speed beside a release's."""
