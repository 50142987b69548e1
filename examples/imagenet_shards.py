"""Images in WebDataset tar shards, as `KEY.jpg` beside `KEY.cls`.

The shards are indexed and then read at random. A stream's order would depend on the ranks and the
workers, and a resume would have to read the stream again up to its step.
"""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import imagenet_ranks as ranks
import numpy as np
from imagenet_images import DataError, ImageFiles, is_hidden, is_image
from numpy.typing import NDArray
from torch.utils.data import DataLoader

MAX_CLASSES = 1_000_000  # a larger label is some other number, and its classifier would not fit

# An image's offset, size and label in each row, and the images' names.
Index = tuple[NDArray[np.int64], NDArray[np.bytes_]]


def find_shards(root: Path, split: str) -> list[Path]:
    return sorted(path for path in root.glob(f"*{split}*.tar") if not is_hidden(path.name))


def members_of(archive: tarfile.TarFile, shard: Path) -> Iterator[dict[str, Any]]:
    """In the form that webdataset groups, but with each file's header in place of its bytes."""
    for member in archive:
        if member.isfile() and not any(map(is_hidden, Path(member.name).parts)):
            yield {"fname": member.name, "data": member, "__url__": str(shard)}


def index_shard(shard: Path) -> Index:
    from webdataset.tariterators import group_by_keys

    rows, names = [], []
    try:
        with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for sample in group_by_keys(members_of(archive, shard)):
                members = (each for each in sample.values() if isinstance(each, tarfile.TarInfo))
                images = [member for member in members if is_image(os.path.basename(member.name))]
                if not images and "cls" not in sample:
                    continue
                if len(images) != 1 or "cls" not in sample:
                    raise DataError(
                        f"{sample['__key__']} in {shard} is not one image next to one .cls file. "
                        "Pack WebDataset shards with tar --sort=name, and unpack other archives"
                    )
                label = read_label(file, sample["cls"], shard)
                rows.append((images[0].offset_data, images[0].size, label))
                names.append(os.fsencode(images[0].name))
            # tarfile takes a damaged or missing header for the end, which is a block of zeros.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it is cut off or damaged at byte {archive.offset}")
    except (OSError, ValueError, tarfile.TarError) as error:
        raise DataError(
            f"cannot read the shard {shard}: replace it with a whole, uncompressed tar ({error})"
        ) from None
    if not rows:
        raise DataError(
            f"{shard} holds no KEY.jpg beside a KEY.cls. If it is not a WebDataset shard, unpack it"
        )
    return np.array(rows, dtype=np.int64), np.array(names)


def read_label(file: BinaryIO, member: tarfile.TarInfo, shard: Path) -> int:
    file.seek(member.offset_data)
    text = file.read(member.size).strip()
    if not text.isdigit() or int(text) >= MAX_CLASSES:
        raise DataError(
            f"{member.name} in {shard} holds {text[:40]!r}, "
            f"and not a class number from 0 to {MAX_CLASSES - 1}"
        )
    return int(text)


def index_or_problem(shard: Path) -> Index | str:
    try:
        return index_shard(shard)
    except DataError as error:
        return str(error)


def index_shards(shards: list[Path], workers: int) -> list[Index]:
    """ImageNet has millions of headers to read, so the ranks and their workers share them."""
    share: Any = shards[ranks.RANK :: ranks.COUNT]
    loader = DataLoader(share, batch_size=None, collate_fn=index_or_problem, num_workers=workers)
    shares = ranks.gather(list(loader))
    results = [shares[i % ranks.COUNT][i // ranks.COUNT] for i in range(len(shards))]
    if problems := [result for result in results if isinstance(result, str)]:
        raise DataError("\n".join(problems))
    return results


class ShardFiles(ImageFiles):
    def __init__(self, root: Path, split: str, workers: int) -> None:
        self.shards = find_shards(root, split)
        if not self.shards:
            raise DataError(f"{root} has tar shards, but none named *{split}*.tar")
        if both := [path for path in self.shards if "train" in path.name and "val" in path.name]:
            raise DataError(f"{both[0]} has both train and val in its name. Rename it")
        if find_spec("webdataset") is None:
            raise DataError(f"to read the shards in {root}, run: pip install webdataset")
        rows, names = zip(*index_shards(self.shards, workers), strict=True)
        self.offsets, self.sizes, self.labels = np.concatenate(rows).T
        self.names = np.concatenate(names)
        self.shard_numbers = np.repeat(np.arange(len(rows)), [*map(len, rows)])
        self.classes = [str(label) for label in range(self.labels.max() + 1)]

    def name(self, index: int) -> str:
        return f"{os.fsdecode(self.names[index])} in {self.shards[self.shard_numbers[index]]}"

    def open(self, index: int) -> BinaryIO:
        with self.shards[self.shard_numbers[index]].open("rb") as file:
            file.seek(self.offsets[index])
            return io.BytesIO(file.read(self.sizes[index]))

    def use_classes(self, classes: list[str]) -> None:
        if self.labels[index := int(self.labels.argmax())] >= len(classes):
            raise DataError(
                f"{self.name(index)} is of class {self.labels[index]}, "
                f"but the training classes end at {len(classes) - 1}"
            )
        self.classes = classes
