"""The callbacks of every run."""

from sounder._training.callbacks.audit import Audit
from sounder._training.callbacks.checkpoints import Checkpoints
from sounder._training.callbacks.evaluation import Evaluation
from sounder._training.callbacks.findings import HealthMonitor
from sounder._training.callbacks.hooks import Hooks
from sounder._training.callbacks.progress import ProgressReport
from sounder._training.callbacks.trackers import Trackers

STANDARD = (Evaluation, Hooks, Audit, Checkpoints, Trackers, HealthMonitor, ProgressReport)
"""They hear of each event in this order. So a hook sees the evaluation, and the audit comes before a checkpoint."""
