"""A LossScaler where Lightning's MixedPrecision plugin takes a GradScaler."""

import copy

import pytest
import torch

from layerwise import LAMB, LossScaler
from tests.support.cases import assert_identical

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"  # advice on workers and GPUs
)


def loss_of(model, batch):
    return model(batch).float().square().mean()


@pytest.mark.parametrize("policy", ["backoff", "statistics"])
@pytest.mark.parametrize("fused_unscale", [False, True])
def test_a_resumed_lightning_run_equals_a_plain_loop(policy, fused_unscale, tmp_path):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    model, batches = torch.nn.Linear(4, 2), list(torch.randn(4, 8, 4))
    clip = None if fused_unscale else 0.1

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = copy.deepcopy(model)

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return LAMB(self.parameters(), lr=0.1, fused_unscale=fused_unscale)

    checkpoint = None
    for epochs in (1, 2):
        module, scaler = Module(), LossScaler("cpu", 2.0**18, policy=policy)
        trainer = lightning.Trainer(
            accelerator="cpu",
            plugins=MixedPrecision("16-mixed", "cpu", scaler),
            max_epochs=epochs,
            gradient_clip_val=clip,
            barebones=True,
        )
        trainer.fit(module, torch.utils.data.DataLoader(batches, None), ckpt_path=checkpoint)
        trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")

    optimizer, twin = LAMB(model.parameters(), lr=0.1), LossScaler(2.0**18, policy=policy)
    for batch in batches * 2:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        twin.scale(loss).backward()
        if clip:
            twin.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        twin.step(optimizer)
        twin.update()
    assert 0 < optimizer.state[model.weight]["step"] < 8  # some overflowed
    assert scaler.state_dict() == twin.state_dict()
    assert_identical(list(module.parameters()), list(model.parameters()))
