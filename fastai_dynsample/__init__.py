"""Decide, while a fastai model trains, which samples it sees. The names here are the whole public API."""

__version__ = "0.1.0"

import warnings as _warnings

import fastai.torch_core as _  # First, since `catch_warnings` would undo the filters that its libraries set

with _warnings.catch_warnings():  # Torch warns of how fastai defines its layers, which a user cannot change
    _warnings.filterwarnings("ignore", "`torch.jit.script`")
    import fastai.layers as _  # noqa: F401

from .adapters.learner.checkpoint.callback import Checkpoint
from .adapters.learner.freeze import FreezeSettled
from .adapters.learner.policy import SamplePolicy
from .adapters.learner.saving import SaveSampling, load_sampling, save_sampling
from .adapters.loop.plan_loader import PlanLoader
from .adapters.loop.sampler import IndexedDataset, PlanSampler
from .audit.data import audit_data
from .audit.fix import fix_labels
from .audit.issues import label_issues
from .audit.plots import plot_batches, plot_data_map, plot_sampling
from .audit.result import Audit
from .audit.show import show_samples
from .audit.use import UseAudit
from .core.checks import SamplingWarning
from .core.stats import SampleStats
from .engine.answers import Batches, Quotas
from .loading.indexed import IndexedDL
from .measure.unreduced import UnreducedLoss
from .migrations import checkpoints, pickles, progress  # noqa: F401 (they register themselves)
from .migrations.old_paths import answer_to_old_paths
from .policies.adjust import AdjustLogits
from .policies.balance import BalanceClasses
from .policies.bins import BatchByBin
from .policies.by_loss import SampleByLoss
from .policies.cycle import CycleClasses
from .policies.easy import SkipEasy
from .policies.length import BatchByLength
from .policies.noisy import SkipNoisy
from .policies.prune import PruneSamples
from .policies.size import EpochSize
from .policies.together import KeepTogether
from .policies.track import TrackSamples
from .policies.weight import WeightSamples
from .streams.stream import Stream
from .transforms import AugmentIf, SampleTransform

answer_to_old_paths()

__all__ = [
    "AdjustLogits",
    "Audit",
    "AugmentIf",
    "BalanceClasses",
    "BatchByBin",
    "BatchByLength",
    "Batches",
    "Checkpoint",
    "CycleClasses",
    "EpochSize",
    "FreezeSettled",
    "IndexedDL",
    "IndexedDataset",
    "KeepTogether",
    "PlanLoader",
    "PlanSampler",
    "PruneSamples",
    "Quotas",
    "SampleByLoss",
    "SamplePolicy",
    "SampleStats",
    "SampleTransform",
    "SamplingWarning",
    "SaveSampling",
    "SkipEasy",
    "SkipNoisy",
    "Stream",
    "TrackSamples",
    "UnreducedLoss",
    "UseAudit",
    "WeightSamples",
    "audit_data",
    "fix_labels",
    "label_issues",
    "load_sampling",
    "plot_batches",
    "plot_data_map",
    "plot_sampling",
    "save_sampling",
    "show_samples",
]
