"""Ten trainers that were written from their papers, with no regard to what compiles."""

import importlib
from pathlib import Path

import pytest
import torch
from toy_loops import eager

import sounder

NAMES = sorted(file.stem for file in (Path(__file__).parents[1] / "zoo" / "trainers").glob("[a-z]*.py"))
ON_PYTORCH = {"c51": 1}
"""Its loss assigns to `lower[mask]`."""


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_trainer_compiles_and_learns_the_same_weights(name, monkeypatch):
    trainer, compile, made = importlib.import_module(f"zoo.trainers.{name}"), sounder.compile, []

    def kept(*arguments, **named):
        made.append(compile(*arguments, **named))
        return made[-1]

    # With its usual epsilon, Adam makes whole steps of rounding errors, as on a bias that a batch norm cancels.
    adam = torch.optim.Adam
    monkeypatch.setattr(
        torch.optim, "Adam", lambda *arguments, **named: adam(*arguments, **named | {"eps": 1e-4})
    )

    def weights(each):
        monkeypatch.setattr(sounder, "compile", each)
        return [module.state_dict() for module in trainer.train(0, trainer.QUICK)]

    torch.testing.assert_close(weights(kept), weights(eager), atol=1e-3, rtol=0)
    assert sum(not each.compiled for each in made) == ON_PYTORCH.get(name, 0)
