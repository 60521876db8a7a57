"""Which callbacks a run has."""

from sounder._training.callbacks.audit import Audit
from sounder._training.callbacks.checkpoints import Checkpoints
from sounder._training.callbacks.evaluation import Evaluation
from sounder._training.callbacks.findings import HealthMonitor
from sounder._training.callbacks.hooks import Hooks
from sounder._training.callbacks.limits import Limits
from sounder._training.callbacks.progress import ProgressReport
from sounder._training.callbacks.trackers import Trackers
from sounder._training.plan import Plan
from sounder._training.trainer import Callback


def callbacks_for(plan: Plan) -> list[type[Callback]]:
    """Return those that the run needs, in order: a hook sees the evaluation, and the audit precedes a checkpoint."""
    wanted = {
        Evaluation: plan.options.eval_every and not plan.options.limits,
        Limits: plan.options.limits,
        Hooks: plan.config.on_update,
        Audit: plan.config.extra_loss or any(spec.architecture.own for spec in plan.policies),
        Checkpoints: plan.config.folder,
        Trackers: plan.options.track or plan.config.trackers,
        HealthMonitor: True,
        ProgressReport: True,
    }
    return [kind for kind, needed in wanted.items() if needed]
