"""Two tiny models, which the recipe finds among torchvision's."""

from torch import nn
from torchvision.models._api import BUILTIN_MODELS


def plain(num_classes):
    """No BatchNorm and no dropout, so that the split into micro-batches cannot matter."""
    layers = [nn.Conv2d(3, 16, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, num_classes))


def tiny(num_classes):
    convolution, *middle, head = plain(num_classes)
    return nn.Sequential(convolution, nn.BatchNorm2d(16), *middle, nn.Dropout(0.1), head)


def add_models(patch):
    for builder in (plain, tiny):
        patch.setattr(builder, "__module__", "torchvision.models.tiny")
        patch.setitem(BUILTIN_MODELS, builder.__name__, builder)
