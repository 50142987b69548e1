"""`exclude` and `adapt_all`."""

import pytest
from torch import nn

from layerwise import param_groups


def tied_model():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(5, 4), "body": nn.Linear(4, 4), "head": nn.Linear(4, 5, bias=False)}
    )
    model.head.weight = model.embed.weight
    return model


@pytest.mark.parametrize(
    "exclude",
    [
        {"embed.weight"},
        "embed.weight",
        ["emb*"],
        ["head.weight"],  # the tied tensor's other name
        ["embed.weight", "cls_token"],  # timm lists names that a model may lack
    ],
)
def test_excluded_tensors_join_no_decay(exclude):
    decayed, undecayed = param_groups(tied_model(), 0.1, exclude=exclude)
    assert decayed["param_names"] == ["body.weight"]
    assert undecayed["param_names"] == ["embed.weight", "body.bias"]
    assert (undecayed["weight_decay"], undecayed["adapt"]) == (0, False)


def test_a_warning_if_nothing_matches():
    with pytest.warns(UserWarning, match=r"exclude=\['embed'\] matches no parameter"):
        decayed, _ = param_groups(tied_model(), 0.1, exclude=["embed"])
    assert decayed["param_names"] == ["embed.weight", "body.weight"]


def test_adapt_all_leaves_no_decay_adapted():
    _, undecayed = param_groups(tied_model(), 0.1, adapt_all=True)
    assert (undecayed["weight_decay"], undecayed["adapt"]) == (0, True)


@pytest.mark.parametrize("bad", [{"exclude": [3]}, {"exclude": None}, {"adapt_all": "yes"}])
def test_bad_values_are_refused_by_name(bad):
    with pytest.raises(TypeError, match=f"{next(iter(bad))} must"):
        param_groups(tied_model(), 0.1, **bad)


def test_the_names_that_timm_gives():
    import timm

    model = timm.create_model("test_vit")
    _, undecayed = param_groups(model, 0.1, exclude=model.no_weight_decay())
    assert {"pos_embed", "cls_token"} <= set(undecayed["param_names"])
