"""A run's environment for evaluation, and the columns that an evaluation gives."""

import contextlib
import math
import statistics
from typing import Any

from sounder._config.measure import EVAL_RATE, EVAL_TOTAL, RETURN_ERROR
from sounder._rollout.evaluation import Evaluator, TimedEvaluator, open_evaluator
from sounder._rollout.outcomes import Evaluation
from sounder._seeding import derive
from sounder._training.trainer import Trainer
from sounder.errors import ConfigError


def evaluator_for(trainer: Trainer) -> Evaluator | TimedEvaluator:
    """Return an evaluator that the trainer's policies can play in. It is closed with the trainer."""
    plan, options, restarts_left = trainer.plan, trainer.plan.options, trainer.plan.options.max_restarts

    def may_replace(problem: str) -> bool:
        nonlocal restarts_left
        if (restarts_left := restarts_left - 1) >= 0:
            trainer.count_lost_process(problem, "It was replaced.")
        return restarts_left >= 0

    source, seed = plan.eval_source or plan.source, derive(options.seed, "eval")
    evaluator = open_evaluator(source, options.eval_episodes, seed, options.step_timeout, may_replace)
    trainer.resources.enter_context(contextlib.closing(evaluator))
    other = evaluator.interfaces().get(None)
    if (other is None) != plan.mapping.is_game:
        raise ConfigError("One of env and eval_env has several agents, and the other has one.")
    if other:
        own = plan.policies[0].architecture
        if problem := own.interface.for_acting_in(other, own.visible_space).mismatch(other):
            raise ConfigError(f"The agent cannot play eval_env: {problem}.")
    return evaluator


def columns_of(result: Evaluation, trainer: Trainer) -> dict[str, Any]:
    scores: dict[str, Any] = {
        "eval_return": result.mean,
        "eval_return_std": result.std,
        "eval_capped": result.capped,
    }
    scores |= {f"eval_return/{name}": own.mean for name, own in result.by_agent.items()}
    if trainer.plan.measure.limits:
        scores[RETURN_ERROR] = result.std / math.sqrt(len(result.returns))
    costs = trainer.plan.measure.costs
    totals = result.knowing(costs).totals
    scores |= {EVAL_TOTAL + name: statistics.fmean(totals[name]) for name in costs}
    if duration := trainer.plan.options.duration:
        time = math.fsum(totals.get(duration, ()))
        scores[EVAL_RATE] = math.fsum(result.returns) / time if time > 0 else None
    return scores | trainer.log.infos.of_evaluation(result.infos, trainer.plan.eval_source is None)
