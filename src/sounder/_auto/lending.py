"""Steps that one candidate collected fill the replay buffer of another."""

from sounder._training.trainer import Trainer


def can_lend(lender: Trainer, borrower: Trainer) -> bool:
    return _collects_in_order(lender) and _reads_alike(lender, borrower)


def lend(lender: Trainer, borrower: Trainer, name: str) -> None:
    """Add the lender's latest batch to the borrower's buffer, if it has one. `can_lend` must hold."""
    if (source := borrower.policies.states[0].algorithm.source) and lender.batches:
        source.borrow(lender.batches[0], name, lender.policies.states[0].updates)


def _collects_in_order(lender: Trainer) -> bool:
    """Return whether each batch goes on where the last one of its environments ended."""
    return lender.plan.algorithm.scheme in ("synchronous", "replay") and not lender.plan.mapping.is_game


def _reads_alike(lender: Trainer, borrower: Trainer) -> bool:
    """One network's memory means nothing to another."""
    ours, theirs = (trainer.policies.jobs[0].network for trainer in (lender, borrower))
    has_feedback = ours.architecture.feedback or theirs.architecture.feedback
    return not (theirs.state or has_feedback) and ours.architecture.interface == theirs.architecture.interface
