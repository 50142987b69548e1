"""The data of imagenet.py: untidy image folders, and an order that does not depend on the ranks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets.folder import IMG_EXTENSIONS
from tqdm import tqdm

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CENTER_CROP = 224 / 256

Key = tuple[int, int]  # the index of an image, and the seed of its augmentation
Sample = tuple[Tensor, int]


class DataError(Exception):
    """Something in the data folder that its owner has to put right."""


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return not is_hidden(name) and name.lower().endswith(IMG_EXTENSIONS)


def images_under(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise DataError(f"cannot list {error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from (os.path.join(parent, name) for name in sorted(files) if is_image(name))


def images_by_class(split: Path) -> dict[str, list[str]]:
    layout = f"{split}/CLASS/IMAGE"
    if not split.is_dir():
        raise DataError(f"{split} is not a folder. Put the images at {layout}")
    entries = sorted(entry for entry in split.iterdir() if not is_hidden(entry.name))
    folders = {entry.name: list(images_under(entry)) for entry in entries if entry.is_dir()}
    classes = {name: paths for name, paths in folders.items() if paths}
    # A few loose images are strays. More than are sorted means that the sorting was not finished.
    loose = sum(is_image(entry.name) and entry.is_file() for entry in entries)
    if loose > sum(map(len, classes.values())):
        raise DataError(
            f"{split} is flat: {loose} images lie directly in it, so they have no labels. "
            f"Move each into a folder named after its class, as {layout}"
        )
    if not classes:
        raise DataError(
            f"{split} holds no images. Unpack any archives, so that they lie at {layout}"
        )
    return classes


class FolderImages(Dataset[Sample]):
    def __init__(self, split: Path, transform: Callable[[Image.Image], Tensor]) -> None:
        by_class = images_by_class(split)
        self.classes = list(by_class)
        self.transform = transform
        # Arrays, because each worker would end up with its own copy of a million Python objects.
        self.paths = np.array([os.fsencode(path) for paths in by_class.values() for path in paths])
        self.labels = np.repeat(np.arange(len(by_class)), [*map(len, by_class.values())])

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, index: int) -> Image.Image:
        path = os.fsdecode(self.paths[index])
        try:
            with Image.open(path) as image:
                return image.convert("RGB")
        except Exception as error:  # Pillow's decoders raise many kinds
            raise DataError(
                f"cannot read the image {path}: replace or delete it ({error})"
            ) from None

    def __getitem__(self, key: Key) -> Sample:
        index, seed = key
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.transform(self.read(index)), int(self.labels[index])


class SyntheticImages(Dataset[Sample]):
    """Noise, in ImageNet's 1,000 classes."""

    def __init__(self, count: int, image_size: int) -> None:
        self.classes = [str(label) for label in range(1000)]
        self.count, self.image_size = count, image_size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, key: Key) -> Sample:
        index, seed = key
        generator = torch.Generator().manual_seed(seed)
        image = torch.randn(3, self.image_size, self.image_size, generator=generator)
        return image, index % len(self.classes)


Images = FolderImages | SyntheticImages


def load_folders(
    root: Path, image_size: int, min_crop_area: float
) -> tuple[FolderImages, FolderImages]:
    normalize = [transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
    random_crop = transforms.RandomResizedCrop(image_size, scale=(min_crop_area, 1.0))
    augment = [random_crop, transforms.RandomHorizontalFlip()]
    center = [transforms.Resize(round(image_size / CENTER_CROP)), transforms.CenterCrop(image_size)]
    train = FolderImages(root / "train", transforms.Compose(augment + normalize))
    val = FolderImages(root / "val", transforms.Compose(center + normalize))
    if train.classes != val.classes:
        only = {
            "train": sorted(set(train.classes) - set(val.classes)),
            "val": sorted(set(val.classes) - set(train.classes)),
        }
        differences = (
            f"{len(names)} only in {root / split} ({', '.join(names[:5])})"
            for split, names in only.items()
            if names
        )
        raise DataError(
            f"the class lists differ: {'; '.join(differences)}. "
            "Rename, add or remove folders until both have images of the same classes"
        )
    return train, val


def check_images(*datasets: FolderImages) -> None:
    """Decodes everything, to name all the corrupt images at once."""
    cases = [(dataset, index) for dataset in datasets for index in range(len(dataset))]

    def problem(case: tuple[FolderImages, int]) -> str | None:
        try:
            case[0].read(case[1])
        except DataError as error:
            return str(error)
        return None

    with ThreadPoolExecutor() as pool:
        results = tqdm(pool.map(problem, cases), "checking", len(cases), unit="img")
        if problems := [result for result in results if result]:
            raise DataError("\n".join([f"{len(problems)} corrupt images", *problems]))


def training_batches(
    count: int, batch_size: int, micro_batch_size: int, rank: int, ranks: int, seed: list[int]
) -> Iterator[list[Key]]:
    """One rank's micro-batches. The global batches and their crops follow from `seed` alone."""
    generator = np.random.default_rng(seed)
    keys = np.stack([generator.permutation(count), generator.integers(2**32, size=count)], axis=1)
    whole_batches = keys[: count - count % batch_size]
    for micro_batch in whole_batches.reshape(-1, micro_batch_size, 2)[rank::ranks]:
        yield [(index, image_seed) for index, image_seed in micro_batch.tolist()]


def validation_batches(count: int, batch_size: int, rank: int, ranks: int) -> list[list[Key]]:
    """Unlike DistributedSampler, this does not pad with repeats to give the ranks equal shares."""
    keys = [(index, index) for index in range(rank, count, ranks)]
    return [keys[start : start + batch_size] for start in range(0, len(keys), batch_size)]
