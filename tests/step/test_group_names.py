"""Groups with and without the names of their parameters can be mixed."""

import pytest
import torch

import layerwise
from tests.support import oracle
from tests.support.cases import assert_identical, every_case, make_params, params_of, train
from tests.support.logs import Log
from tests.support.saving import through_a_file


def mixed(case, named_first):
    named = {"params": list(zip("abc", make_params(), strict=True))}
    unnamed = {"params": make_params()}
    first, second = (named, unnamed) if named_first else (unnamed, named)
    optimizer = case.make([first])
    optimizer.add_param_group(second)
    return optimizer


@every_case
@pytest.mark.parametrize("named_first", [True, False])
def test_a_group_of_the_other_kind_is_added_stepped_and_logged(case, named_first):
    optimizer = mixed(case, named_first)
    follower = oracle.Oracle(case.rule, optimizer)
    with layerwise.NormMonitor(optimizer, log := Log(), every=1):
        train(optimizer, follower)
    follower.check()
    names = [key.partition("/")[2] for key in log[3] if key.startswith("grad_norm/")]
    assert len(names) == 6
    assert {"a", "b", "c"} < set(names)


@pytest.mark.parametrize("cls", [layerwise.LARS, layerwise.LAMB, layerwise.AdamW])
@pytest.mark.parametrize("named_first", [True, False])
def test_both_kinds_in_the_constructor(cls, named_first):
    groups = [{"params": [("w", *make_params([(3, 3)]))]}, {"params": make_params()}]
    optimizer = cls(groups if named_first else groups[::-1], lr=0.1)
    train(optimizer)
    assert [optimizer.state[param]["step"] for param in params_of(optimizer)] == [3] * 4
    assert optimizer.param_groups[0 if named_first else 1]["param_names"] == ["w"]


@every_case
@pytest.mark.parametrize("named_first", [True, False])
def test_mixed_groups_resume(case, named_first):
    def run(resume):
        torch.manual_seed(0)
        optimizer = mixed(case, named_first)
        train(optimizer)
        if resume:
            saved, old = through_a_file(optimizer.state_dict()), params_of(optimizer)
            optimizer = mixed(case, named_first)
            for param, value in zip(params_of(optimizer), old, strict=True):
                param.data.copy_(value)
            optimizer.load_state_dict(saved)
        torch.manual_seed(1)
        train(optimizer)
        return params_of(optimizer)

    assert_identical(run(resume=True), run(resume=False))


@every_case
@pytest.mark.filterwarnings("ignore::UserWarning:lightning")  # advice on workers and devices
def test_lightnings_backbone_finetuning(case, tmp_path):
    import lightning
    from lightning.pytorch.callbacks import BackboneFinetuning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)

        def training_step(self, batch):
            return self.head(self.backbone(batch)).square().mean()

        def configure_optimizers(self):
            return case.make(layerwise.param_groups(self.head, 0.01))

    module = Module()
    trainer = lightning.Trainer(
        max_epochs=3,
        callbacks=[BackboneFinetuning(unfreeze_backbone_at_epoch=1)],
        accelerator="cpu",
        default_root_dir=tmp_path,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))
    state = trainer.optimizers[0].state
    assert (state[module.head.weight]["step"], state[module.backbone.weight]["step"]) == (6, 4)
