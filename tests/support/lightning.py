"""A tiny run of Lightning's Trainer."""

import lightning as L
import torch

import fp8autocast as fp8
from tests.support.integrations import batch, mlp


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, *_):
        y = self.net(batch(self.global_step, self.global_rank).to(self.device, self.dtype))
        self.computed_in = y.dtype
        return y.float().square().mean()

    def validation_step(self, *_):
        self.net(1000 * batch(0).to(self.device, self.dtype))
        self.validated_in_fp8 = fp8.FP8State.is_fp8_enabled()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit(epochs, plugin, *, resume=None, save=None, accelerator="cpu", devices=1, **options):
    """Two steps an epoch."""
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(max_epochs=epochs, plugins=plugin, accelerator=accelerator, devices=devices, **quiet, **options)
    trainer.fit(model := Regression(), range(2), range(1), ckpt_path=resume, weights_only=True)
    if save:
        trainer.save_checkpoint(save)
    return model
