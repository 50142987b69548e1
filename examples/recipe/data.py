"""Turns images into augmented batches, in an order that does not depend on the ranks.

Every random choice follows from a seed that travels with the image's index. So an epoch can start
at any step, and the loader has no state to save.
"""

from __future__ import annotations

import argparse
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.transforms import v2
from tqdm import tqdm

from . import ranks
from .files import DataError, FolderFiles, ImageFiles, check_same_classes, open_split
from .job import block_stop_signals, stop_signals_blocked

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CENTER_CROP = 224 / 256
MAX_REPLACEMENTS = 100  # of one corrupt training image

Key = tuple[int, int]  # the index of an image, and the seed of its augmentation
Batch = tuple[Tensor, Tensor]  # images, and labels or their probabilities


def for_training(args: argparse.Namespace, batch_size: int) -> tuple[Images, Images]:
    if args.synthetic:
        noise = SyntheticImages(4 * batch_size, args, is_training=True)
        return noise, SyntheticImages(batch_size, args, is_training=False)
    train, val = open_split(args, "train"), open_split(args, "val")
    if isinstance(train, FolderFiles) and isinstance(val, FolderFiles):
        check_same_classes(train, val)
    val.use_classes(train.classes)
    if len(train) < batch_size:
        raise DataError(
            f"{len(train)} training images do not fill one batch of {batch_size}. "
            "Lower --batch-size"
        )
    if args.check_images:
        check_images([train, val], args.skip_corrupt)
    return RealImages(train, args, is_training=True), RealImages(val, args, is_training=False)


def for_evaluation(args: argparse.Namespace, classes: list[str] | None, batch_size: int) -> Images:
    if args.synthetic:
        return SyntheticImages(args.batch_size or batch_size, args, is_training=False)
    val = open_split(args, "val")
    val.use_classes(classes or val.classes)
    if args.check_images:
        check_images([val], args.skip_corrupt)
    return RealImages(val, args, is_training=False)


def check_images(splits: list[ImageFiles], skip_corrupt: bool) -> None:
    """Decodes everything, to name all the corrupt images at once."""
    cases = [(files, index) for files in splits for index in range(len(files))]
    share = cases[ranks.RANK :: ranks.COUNT]

    def problem(case: tuple[ImageFiles, int]) -> str | None:
        try:
            case[0].read(case[1])
        except DataError as error:
            return str(error)
        return None

    with ThreadPoolExecutor() as pool:
        results = pool.map(problem, share)
        progress = tqdm(results, "checking", len(share), unit="img", disable=ranks.RANK != 0)
        found = [result for result in progress if result]
    if problems := [each for of_rank in ranks.gather(found) for each in of_rank]:
        report = "\n".join([f"{len(problems)} corrupt images", *problems])
        if not skip_corrupt:
            raise DataError(f"{report}\nReplace or delete them, or add --skip-corrupt")
        ranks.say(report)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Without workers, augmentation shares its generator with dropout, and must not move it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Images(Dataset[Any], ABC):
    """Indexed by a whole micro-batch of keys, since mixup and CutMix work on all of them."""

    def __init__(
        self, count: int, classes: list[str], args: argparse.Namespace, is_training: bool
    ) -> None:
        self.count, self.classes, self.is_training = count, classes, is_training
        self.corrupt: set[str] = set()  # what this rank has met, and told the user of
        mixes = [
            mix(alpha=alpha, num_classes=len(classes))
            for mix, alpha in ((v2.MixUp, args.mixup), (v2.CutMix, args.cutmix))
            if alpha and is_training
        ]
        self.mix = v2.RandomChoice(mixes) if mixes else None

    @abstractmethod
    def sample(self, index: int, seed: int) -> tuple[Tensor, int]: ...

    @abstractmethod
    def fingerprint(self) -> str: ...

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, keys: list[Key]) -> tuple[Batch | None, list[str]]:
        """Also returns what was skipped. There is no batch if that was all of it."""
        skipped: list[str] = []
        samples = [sample for key in keys if (sample := self.sample_or_skip(key, skipped))]
        if not samples:
            return None, skipped
        batch = torch.utils.data.default_collate(samples)
        if self.mix:
            with seeded(keys[0][1] + 1):  # not the stream that cropped the first image
                batch = self.mix(*batch)
        return batch, skipped

    def sample_or_skip(self, key: Key, skipped: list[str]) -> tuple[Tensor, int] | None:
        """In training another image takes a corrupt one's place, so that the batch stays full."""
        index, seed = key
        for attempt in range(MAX_REPLACEMENTS):
            try:
                return self.sample(index, seed)
            except DataError as error:
                skipped.append(str(error))
            if not self.is_training:
                return None
            index = int(np.random.default_rng([seed, attempt]).integers(self.count))
        raise DataError(f"{MAX_REPLACEMENTS} images in a row were corrupt. The last: {skipped[-1]}")


class RealImages(Images):
    def __init__(self, files: ImageFiles, args: argparse.Namespace, is_training: bool) -> None:
        super().__init__(len(files), files.classes, args, is_training)
        self.files, size = files, args.image_size
        if is_training:
            crop = transforms.RandomResizedCrop(size, scale=(args.min_crop_area, 1.0))
            framing = [crop, transforms.RandomHorizontalFlip()]
        else:
            framing = [transforms.Resize(round(size / CENTER_CROP)), transforms.CenterCrop(size)]
        normalize = [transforms.ToTensor(), transforms.Normalize(MEAN, DEVIATION)]
        self.transform = transforms.Compose(framing + normalize)

    def sample(self, index: int, seed: int) -> tuple[Tensor, int]:
        with seeded(seed):
            return self.transform(self.files.read(index)), int(self.files.labels[index])

    def fingerprint(self) -> str:
        return self.files.fingerprint()


class SyntheticImages(Images):
    """Noise, in ImageNet's 1,000 classes."""

    def __init__(self, count: int, args: argparse.Namespace, is_training: bool) -> None:
        super().__init__(count, [str(label) for label in range(1000)], args, is_training)
        self.image_size = args.image_size

    def sample(self, index: int, seed: int) -> tuple[Tensor, int]:
        generator = torch.Generator().manual_seed(seed)
        image = torch.randn(3, self.image_size, self.image_size, generator=generator)
        return image, index % len(self.classes)

    def fingerprint(self) -> str:
        return "noise"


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


@contextmanager
def load(images: Images, batches: Iterable[list[Key]], workers: int) -> Iterator[Iterator[Batch]]:
    """The workers outlive a stop signal, because the step in progress still needs their images."""
    loader = DataLoader(
        images,
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        pin_memory=ranks.DEVICE.type == "cuda",
        worker_init_fn=block_stop_signals,
    )
    if workers:
        ranks.settle()
    with stop_signals_blocked():  # workers inherit this, so they are safe while they start too
        results = iter(loader)
    try:
        yield name_the_skipped(results, images.corrupt)
    finally:
        if workers:  # at exit, Python would send them SIGTERM and then wait for ever
            results._shutdown_workers()  # type: ignore[attr-defined]


def name_the_skipped(
    results: Iterator[tuple[Batch | None, list[str]]], named: set[str]
) -> Iterator[Batch]:
    for batch, skipped in results:
        for problem in skipped:
            if problem not in named:
                named.add(problem)
                tqdm.write(f"skipped: {problem}", sys.stderr)
        if batch is not None:
            yield batch


def corrupt_image(images: Images) -> str | None:
    """The complaint about one that any rank has met."""
    if not ranks.highest(len(images.corrupt))[0]:
        return None
    return f"{min(set().union(*ranks.gather(images.corrupt)))}. Replace it, or add --skip-corrupt"
