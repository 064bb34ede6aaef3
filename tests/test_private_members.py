"""Every private member of torch, Lightning, transformers, TRL and Accelerate that the package uses.

When a new version of one of those breaks a fit, look here first. Each entry says where the member is used.
"""

import ast
import inspect
import re
from functools import cache, reduce
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import ROOT

MEMBERS = {  # Each is a path from one of `owners()`, or from TRL, which the oldest environment lacks
    "torch._C.DisableTorchFunctionSubclass": "adapters/loop/row_weights adapters/trainer/pairs",
    "torch._C._current_graph_task_id": "adapters/loop/backward_watch",
    "torch.cpu._is_avx512_bf16_supported": "audit/samples/embedders",
    "torch._dynamo": "adapters/loop/calls",
    "torch.autograd._get_sequence_nr": "tensors/graphs",
    "torch.nn.modules.batchnorm._BatchNorm": "tensors/trials freezing/holding freezing/stages",
    "torch.utils.data.DataLoader._get_iterator": "adapters/loop/prefetch",
    "torch.utils.data._utils.worker._worker_info": "streams/source",
    "Tensor._base": "tensors/graphs",
    "Module._buffers": "tensors/trials freezing/proof adapters/learner/checkpoint/describing",
    "Module._compiled_call_impl": "freezing/holding adapters/trainer/outputs",
    "Module._forward_hooks": "tensors/trials freezing/proof",
    "Module._forward_pre_hooks": "freezing/proof",
    "Module._modules": "tensors/trials freezing/proof freezing/holding",
    "Module._parameters": "tensors/trials freezing/proof",
    "OptimizedModule._orig_mod": "tensors/trials freezing/holding",
    "NllLossBackward._input_metadata": "tensors/graphs",
    "NllLossBackward._sequence_nr": "measure/reach",
    "NllLossBackward._saved_reduction": "measure/loss_graph",
    "NllLossBackward._saved_weight": "measure/loss_graph",
    "BinaryCrossEntropyWithLogitsBackward._saved_pos_weight": "measure/loss_graph",
    "MulBackward._saved_other": "measure/loss_graph",
    "lightning_loops._FitLoop": "adapters/loop/lightning_guard",
    "lightning_loops._TrainingEpochLoop": "adapters/loop/lightning_guard",
    "fit_loop._combined_loader.limits": "lightning",
    "fit_loop._data_fetcher.done": "lightning",
    "fit_loop._data_fetcher.length": "lightning",
    "fit_loop._data_source.instance": "lightning",
    "fit_loop.epoch_loop._batches_that_stepped": "lightning",
    "Trainer._get_num_items_in_batch": "transformers",
    "Trainer._init_training_state": "transformers",
    "Trainer._maybe_log_save_evaluate": "transformers",
    "Trainer._run_epoch": "transformers",
    "Trainer._save_optimizer_and_scheduler": "transformers",
    "Trainer._train_batch_size": "adapters/trainer/settings adapters/trainer/stream_data",
    "Trainer._validate_args": "transformers",
    "trl.SFTTrainer._prepare_dataset": "transformers",
    "trl.DPOTrainer._prepare_dataset": "transformers",
    "ddp._DDPSinkBackward": "adapters/trainer/output_graph",
    "PartialState._shared_state": "adapters/loop/sampler",
}
PARAMETERS = {  # The first ones of a method, which are passed by position, and then those that are passed by name
    "Trainer._get_num_items_in_batch": ("batch_samples device", ""),
    "Trainer._init_training_state": (
        "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
        "",
    ),
    "Trainer._maybe_log_save_evaluate": ("tr_loss grad_norm", "model trial epoch ignore_keys_for_eval start_time"),
    "Trainer._run_epoch": (
        "",
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval start_time",
    ),
    "Trainer._save_optimizer_and_scheduler": ("output_dir", ""),
    "trl.SFTTrainer._prepare_dataset": ("self", "dataset args packing formatting_func dataset_name"),
    "trl.DPOTrainer._prepare_dataset": ("self", "dataset args dataset_name"),
}
OF_OTHERS = {"_getframe", "_fields", "_name", "_default_sort", "_state", "_na"}  # Python's, fastai's and fastcore's
OUR_KEYS = {"_record", "_logits", "_unpickled", "_pickle_version"}  # Set through `vars`


@cache
def owners():
    import accelerate
    import lightning
    import transformers
    from lightning.pytorch import loops

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return None

        def configure_optimizers(self):
            return None

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet)
    Module.on_train_epoch_end = lambda _: vars(fit_loop).update(vars(trainer.fit_loop))  # It lets go of them at the end
    fit_loop = SimpleNamespace()
    trainer.fit(Module(), torch.utils.data.DataLoader([0.0]))
    logits, layer = torch.zeros(2, 2, requires_grad=True), torch.nn.Linear(2, 2)
    return SimpleNamespace(
        torch=torch,
        Tensor=logits,
        Module=layer,
        OptimizedModule=torch.compile(layer, backend="eager"),
        NllLossBackward=F.nll_loss(logits, torch.arange(2)).grad_fn,
        BinaryCrossEntropyWithLogitsBackward=F.binary_cross_entropy_with_logits(logits, torch.ones(2, 2)).grad_fn,
        MulBackward=(2 * logits).grad_fn,
        lightning_loops=loops,
        fit_loop=fit_loop,
        Trainer=transformers.Trainer(layer, transformers.TrainingArguments(use_cpu=True, report_to="none")),
        ddp=SimpleNamespace(**{(node := torch.nn.parallel.distributed._DDPSink._backward_cls).__name__: node}),
        PartialState=accelerate.PartialState,
    )


def member(path):
    first, *rest = path.split(".")
    owner = pytest.importorskip("trl") if first == "trl" else getattr(owners(), first)
    return reduce(getattr, rest, owner)


@pytest.mark.parametrize("path", MEMBERS)
def test_it_is_still_there(path):
    member(path)


@pytest.mark.parametrize("path", PARAMETERS)
def test_it_still_takes_these_parameters(path):
    (first, named), parameters = map(str.split, PARAMETERS[path]), list(inspect.signature(member(path)).parameters)
    assert parameters[: len(first)] == first and set(named) <= set(parameters)


def private_names(tree):
    """Those that `tree` defines for itself, and those that it reads as attributes, imports or names in text."""
    own, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_set_on_self = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (own if is_set_on_self else used).add(node.attr)
        elif isinstance(node, ast.alias):
            used.add(node.name)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value.removeprefix("torch."))
    return own, {name for name in used if re.fullmatch(r"_[A-Za-z]\w*", name)}


def test_the_list_is_whole_and_says_where_each_is_used():
    package, listed = ROOT / "fastai_dynsample", {}
    paths = [path for path in package.rglob("[a-z]*.py") if path.parent.name != "migrations"]  # Those read our own
    names = {
        path.relative_to(package).with_suffix("").as_posix(): private_names(ast.parse(path.read_text()))
        for path in paths
    }
    for path, modules in MEMBERS.items():
        for name in re.findall(r"\b_\w+", path):
            listed.setdefault(name, set()).update(modules.split())
    ours = set().union(*(own for own, _ in names.values()), OF_OTHERS, OUR_KEYS) - listed.keys()
    found = {}
    for module, (_, used) in names.items():
        for name in used - ours:
            found.setdefault(name, set()).add(module)
    assert found == listed
