"""Lightning and the Hugging Face Trainer train on a second device as on the CPU, and we add no wait."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from device_fits import LR, Fit, assert_alike, loop_fit, new_model
from support import tensors
from torch.utils.data import TensorDataset

import fastai_dynsample as dyn

pytestmark = pytest.mark.xdist_group("trainers")  # Only one worker then imports them


@pytest.mark.parametrize("name", ["tags", "causal"])
def test_the_trainer(name, device, waits, monkeypatch):
    from hugging_face import TASKS, N

    def fit(on_cpu):
        policies = [dyn.WeightSamples(np.arange(N) % 3), dyn.SkipEasy(seed=0, start=0.5)]
        policies += [dyn.AdjustLogits()] * (name == "tags")
        options = {"use_cpu": on_cpu, "num_train_epochs": 2, "gradient_accumulation_steps": 2}
        trainer = TASKS[name].trainer(policies, **options)
        fit = Fit(trainer.model, waits)
        trainer.model.register_forward_pre_hook(
            lambda *_: fit.note(trainer._fit.run.number, trainer._fit.batches.handed[0].idx)
        )
        trainer.train()
        return fit, trainer.stats

    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)  # The stand-in has none
    on_cpu, here = fit(True)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
    on_device, there = fit(False)
    assert next(on_device.model.parameters()).device == device
    assert_alike(on_device, on_cpu, atol=1e-3)
    np.testing.assert_allclose(there.loss, here.loss, atol=1e-3)
    del on_device.marks[0]  # The first batch shows what the loss is
    assert on_device.late_waits == []


def test_lightning(device, waits):
    import lightning as L
    from lightning.pytorch.strategies import SingleDeviceStrategy

    from fastai_dynsample.lightning import Sampling

    class AnyDevice(L.pytorch.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    class Module(L.LightningModule):
        def training_step(self, batch, batch_idx):
            (idx, x, y), loader = batch, self.trainer.train_dataloader
            assert idx.device == device  # Lightning moves it too
            pred = self.net(x)
            loss = (F.cross_entropy(loader.adjust(pred), y, reduction="none") * loader.weights(idx)).mean()
            loader.update(idx, F.cross_entropy(pred, y, reduction="none"), pred=pred, yb=y)
            fit.note(-1 - self.current_epoch if self.trainer.is_last_batch else self.current_epoch, idx)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), LR, foreach=False)

    here, there = ([dyn.WeightSamples(np.arange(48) % 3), dyn.SkipEasy(seed=0), dyn.AdjustLogits()] for _ in range(2))
    module, fit = Module(), Fit(new_model("cpu"), waits)
    module.net = fit.model
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = L.Trainer(strategy=SingleDeviceStrategy(device, AnyDevice()), max_epochs=2, callbacks=Sampling(), **quiet)
    trainer.fit(module, dyn.PlanLoader(TensorDataset(*tensors(48)), 8, there, n_epoch=2, seed=0))
    assert_alike(fit, loop_fit("PlanLoader", "cpu", here))
    assert fit.late_waits == []


@pytest.mark.parametrize("name", ["Trainer, padding-free", "Trainer, experts", "SFT, packing", "DPO"])
def test_a_language_model(name, device, monkeypatch):
    from language_models import SETUPS, WEIGHTS

    def fit(on_cpu):
        policies = [dyn.WeightSamples(WEIGHTS), dyn.TrackSamples("source")]
        trainer = SETUPS[name].trainer(policies, use_cpu=on_cpu, gradient_checkpointing=False)  # The stand-in lacks it
        trainer.train()
        return trainer

    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    here = fit(True)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
    assert (there := fit(False)).model.device == device
    np.testing.assert_allclose(there.stats.loss, here.stats.loss, rtol=0.01)
    torch.testing.assert_close(there.model.cpu().state_dict(), here.model.state_dict(), rtol=0.01, atol=1e-3)
