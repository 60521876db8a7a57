"""The reference is what the docstrings and the help texts say."""

import dataclasses
import inspect
import re

import pytest

import sounder
from scripts import reference
from sounder._algorithms.registry import NAMED
from sounder._config.options import Options


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text(encoding="utf-8").splitlines() == reference.page().splitlines(), (
        "docs/reference.md is stale. Rewrite it with: python scripts/reference.py"
    )


def test_the_reference_has_every_setting():
    text = reference.PAGE.read_text(encoding="utf-8")
    names = {
        field.name for kind in (Options, sounder.Model, *NAMED.values()) for field in dataclasses.fields(kind)
    }
    assert [name for name in sorted(names) if f"`{name}`" not in text] == []


@pytest.mark.parametrize("name", ["train", "imitate", "evaluate", "compare", "Dataset", "Controller"])
def test_a_docstring_describes_each_argument_once(name):
    function = getattr(sounder, name)
    section = inspect.getdoc(function).partition("Args:\n")[2]
    described = [name for names, _ in reference.definitions(section) for name in names.split(", ")]
    taken = [re.sub(r"\*|=.*", "", text) for text in reference.parameters(function) if text != "*"]
    assert sorted(described) == sorted(taken)


def test_a_public_name_without_a_place_on_the_page_is_refused(monkeypatch):
    monkeypatch.setattr(sounder, "__all__", [*sounder.__all__, "novelty"])
    with pytest.raises(LookupError, match="novelty"):
        reference.page()
