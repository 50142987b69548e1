"""Images in untidy folders: a folder for each class, or Kaggle's flat `val`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import imagenet_kaggle as kaggle
import numpy as np
from imagenet_images import DataError, ImageFiles, is_hidden, is_image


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
        if split.name == "val" and (solution := kaggle.find_solution(split.parent)):
            return kaggle.sort_into_classes(images_under(split), solution)
        or_kaggle = f", or put Kaggle's {kaggle.SOLUTION} beside it" if split.name == "val" else ""
        raise DataError(
            f"{split} is flat: {loose} images lie directly in it, so they have no labels. "
            f"Move each into a folder named after its class, as {layout}{or_kaggle}"
        )
    if not classes:
        raise DataError(
            f"{split} holds no images. Unpack any archives, so that they lie at {layout}"
        )
    return classes


class FolderFiles(ImageFiles):
    def __init__(self, split: Path) -> None:
        by_class = images_by_class(split)
        self.split, self.classes = split, list(by_class)
        self.paths = np.array([os.fsencode(path) for paths in by_class.values() for path in paths])
        self.labels = np.repeat(np.arange(len(by_class)), [*map(len, by_class.values())])

    def name(self, index: int) -> str:
        return os.fsdecode(self.paths[index])

    def open(self, index: int) -> BinaryIO:
        return Path(self.name(index)).open("rb")

    def use_classes(self, classes: list[str]) -> None:
        numbers = {name: number for number, name in enumerate(classes)}
        if unknown := [name for name in self.classes if name not in numbers]:
            raise DataError(
                f"{self.split} has {len(unknown)} classes that the model was not trained on "
                f"({', '.join(unknown[:5])})"
            )
        self.labels = np.array([numbers[name] for name in self.classes])[self.labels]
        self.classes = classes


def check_same_classes(train: FolderFiles, val: FolderFiles) -> None:
    differences = [
        f"{len(names)} only in {one.split} ({', '.join(names[:5])})"
        for one, other in ((train, val), (val, train))
        if (names := sorted(set(one.classes) - set(other.classes)))
    ]
    if differences:
        raise DataError(
            f"the class lists differ: {'; '.join(differences)}. "
            "Rename, add or remove classes until both have images of the same ones"
        )
