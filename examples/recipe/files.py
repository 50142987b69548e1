"""Labelled image files, in class folders, Kaggle's layout or tar shards, and their decoding."""

from __future__ import annotations

import argparse
import csv
import hashlib
import io
import os
import re
import tarfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch.utils.data import DataLoader
from torchvision.datasets.folder import IMG_EXTENSIONS

from . import ranks

BACKGROUND = "white"  # behind transparent pixels
END_OF_JPEG = b"\xff\xd9"

KAGGLE_SOLUTION = "LOC_val_solution.csv"
KAGGLE_IMAGES = Path("ILSVRC/Data/CLS-LOC")  # in its archive, which has the solution at the top
KAGGLE_COLUMNS = ("imageid", "predictionstring")

MAX_CLASSES = 1_000_000  # a larger label is some other number, and its classifier would not fit
# A tar ends with two blocks of zeros, and pads them to a whole record. `tar -A` does so twice.
MAX_PADDING = 2 * (tarfile.RECORDSIZE + tarfile.BLOCKSIZE)

# An image's offset, size and label in each row, and the images' names.
Index = tuple[NDArray[np.int64], NDArray[np.bytes_]]


class DataError(Exception):
    """Something in the data folder that its owner has to put right."""


def open_split(args: argparse.Namespace, split: str) -> ImageFiles:
    root = args.data / KAGGLE_IMAGES if (args.data / KAGGLE_IMAGES).is_dir() else args.data
    # Folders come first, because the archives that they were unpacked from often lie beside them.
    if not (root / split).is_dir() and (find_shards(root, "train") or find_shards(root, "val")):
        return ShardFiles(root, split, args.workers)
    return FolderFiles(root / split)


class ImageFiles(ABC):
    """Subclasses hold arrays, because each worker would copy a million Python objects."""

    classes: list[str]
    labels: NDArray[np.int64]
    paths: NDArray[np.bytes_]  # on the disk, or within a shard

    @abstractmethod
    def name(self, index: int) -> str:
        """Tells the user where the image is."""

    @abstractmethod
    def open(self, index: int) -> BinaryIO: ...

    @abstractmethod
    def use_classes(self, classes: list[str]) -> None:
        """Numbers the labels as a model that was trained on `classes` does."""

    def __len__(self) -> int:
        return len(self.labels)

    def fingerprint(self) -> str:
        """Of the names and labels in order, so the data may move and an image may be repaired."""
        digest = hashlib.sha256(self.labels.tobytes())
        for path in self.paths:
            digest.update(os.path.basename(path))
        return digest.hexdigest()

    def read(self, index: int) -> Image.Image:
        try:
            with self.open(index) as file:
                return decode(file)
        except Exception as error:  # Pillow's decoders raise many kinds
            # This one's own message would show the address of the file object.
            cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
            raise DataError(f"cannot read the image {self.name(index)} ({cause})") from None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return not is_hidden(name) and name.lower().endswith(IMG_EXTENSIONS)


def decode(file: BinaryIO) -> Image.Image:
    """In RGB, as a viewer would show it."""
    with Image.open(file) as image:
        # libjpeg would decode the zeros that a stopped download leaves. The file is at the pixels.
        rest = file.read() if image.format in ("JPEG", "MPO") else b""
        if rest.endswith(b"\0\0") and END_OF_JPEG not in rest:
            raise ValueError("it is cut off, and ends in zeros")
        image.load()
        with suppress(Exception):  # broken EXIF data is common, and leaves the pixels usable
            ImageOps.exif_transpose(image, in_place=True)
        shown = in_8_bits(image)
        if shown.has_transparency_data:
            background = Image.new("RGBA", shown.size, BACKGROUND)
            shown = Image.alpha_composite(background, shown.convert("RGBA"))
        return shown.convert("RGB")


def in_8_bits(image: Image.Image) -> Image.Image:
    """convert() would clip everything above 255 to white."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        shades = np.asarray(image)
        alpha = 255 * (shades != image.info.get("transparency"))
        return Image.fromarray(np.dstack([shades >> 8, alpha]).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values do not say which is white: save it in 8 or 16 bits")
    return image


class FolderFiles(ImageFiles):
    """Images in untidy folders: one for each class, or Kaggle's flat `val`, with a CSV file."""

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
        if split.name == "val" and (solution := find_solution(split.parent)):
            return sort_into_classes(images_under(split), solution)
        or_kaggle = f", or put Kaggle's {KAGGLE_SOLUTION} beside it" if split.name == "val" else ""
        raise DataError(
            f"{split} is flat: {loose} images lie directly in it, so they have no labels. "
            f"Move each into a folder named after its class, as {layout}{or_kaggle}"
        )
    if not classes:
        raise DataError(
            f"{split} holds no images. Unpack any archives, so that they lie at {layout}"
        )
    return classes


def images_under(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise DataError(f"cannot list {error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        yield from (os.path.join(parent, name) for name in sorted(files) if is_image(name))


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


def find_solution(root: Path) -> Path | None:
    places, whole = [root], root.absolute()
    if whole.parts[-len(KAGGLE_IMAGES.parts) :] == KAGGLE_IMAGES.parts:
        places.append(whole.parents[len(KAGGLE_IMAGES.parts) - 1])
    return next(
        (place / KAGGLE_SOLUTION for place in places if (place / KAGGLE_SOLUTION).is_file()), None
    )


def sort_into_classes(paths: Iterable[str], solution: Path) -> dict[str, list[str]]:
    classes = read_solution(solution)
    images: dict[str, str] = {}
    for path in paths:
        if (twin := images.setdefault(image_id(path), path)) != path:
            raise DataError(f"{twin} and {path} have the same ImageId. Delete one of them")
    if unlabelled := [path for image, path in images.items() if image not in classes]:
        raise DataError(
            f"{solution} gives no class for {len(unlabelled)} images "
            f"({', '.join(unlabelled[:5])}). Add their rows, or remove the images"
        )
    if absent := [image for image in classes if image not in images]:
        ranks.say(f"{len(absent)} rows of {solution} have no image ({', '.join(absent[:5])})")
    by_class = defaultdict(list)
    for image, path in images.items():
        by_class[classes[image]].append(path)
    return dict(sorted(by_class.items()))


def read_solution(path: Path) -> dict[str, str]:
    """Each image's class, which is the first word of its prediction."""
    classes: dict[str, str] = {}
    try:
        for line, image, prediction in rows_of(path):
            if image and (words := prediction.split()):
                earlier = classes.setdefault(image_id(image), words[0])
                if earlier != words[0]:
                    raise DataError(
                        f"line {line} of {path} puts {image} in {words[0]}, and an earlier line "
                        f"puts it in {earlier}. Delete the wrong one"
                    )
    except (OSError, csv.Error) as error:
        raise DataError(f"cannot read {path}: {error}") from None
    except UnicodeDecodeError:
        raise DataError(f'{path} is not in UTF-8. Save it again as "CSV UTF-8"') from None
    return classes


def rows_of(path: Path) -> Iterator[tuple[int, str, str]]:
    """The line number and the two cells of each row under the header, wherever that is."""
    text = path.read_text(encoding="utf-8-sig")
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            titles = [re.sub("[^a-z]", "", cell.lower()) for cell in row]
            if set(KAGGLE_COLUMNS) <= set(titles):
                image, prediction = map(titles.index, KAGGLE_COLUMNS)
                for cells in reader:
                    cells += [""] * len(titles)
                    yield reader.line_num, cells[image].strip(), cells[prediction]
                return
    raise DataError(f"{path} has no header with the columns ImageId and PredictionString in UTF-8")


def image_id(name: str) -> str:
    name = os.path.basename(name)
    return os.path.splitext(name)[0] if is_image(name) else name


class ShardFiles(ImageFiles):
    """Images in WebDataset tar shards, as `KEY.jpg` beside `KEY.cls`.

    The shards are indexed and then read at random. A stream's order would depend on the ranks and
    the workers, and a resume would have to read the stream again up to its step.
    """

    def __init__(self, root: Path, split: str, workers: int) -> None:
        check_none_is_missing(root, split)
        self.shards = find_shards(root, split)
        if not self.shards:
            raise DataError(f"{root} has tar shards, but none named *{split}*.tar")
        if both := [path for path in self.shards if "train" in path.name and "val" in path.name]:
            raise DataError(f"{both[0]} has both train and val in its name. Rename it")
        if find_spec("webdataset") is None:
            raise DataError(f"to read the shards in {root}, run: pip install webdataset")
        rows, names = zip(*index_shards(self.shards, workers), strict=True)
        self.offsets, self.sizes, self.labels = np.concatenate(rows).T
        self.paths = np.concatenate(names)
        self.shard_numbers = np.repeat(np.arange(len(rows)), [*map(len, rows)])
        self.classes = [str(label) for label in range(self.labels.max() + 1)]

    def name(self, index: int) -> str:
        return f"{os.fsdecode(self.paths[index])} in {self.shards[self.shard_numbers[index]]}"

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


def find_shards(root: Path, split: str) -> list[Path]:
    return sorted(path for path in root.glob(f"*{split}*.tar") if not is_hidden(path.name))


def check_none_is_missing(root: Path, split: str) -> None:
    for path in sorted(root.glob(f"*{split}*.tar.*")):
        shard = root / f"{path.name.partition('.tar.')[0]}.tar"
        if not is_hidden(path.name) and not shard.exists():
            raise DataError(
                f"there is {path}, but no {shard.name}. Finish its download, decompress it, or "
                "move it away"
            )


def index_shards(shards: list[Path], workers: int) -> list[Index]:
    """ImageNet has millions of headers to read, so the ranks and their workers share them."""
    share: Any = shards[ranks.RANK :: ranks.COUNT]
    loader = DataLoader(share, batch_size=None, collate_fn=index_or_problem, num_workers=workers)
    if workers:
        ranks.settle()
    shares = ranks.gather(list(loader))
    results = [shares[i % ranks.COUNT][i // ranks.COUNT] for i in range(len(shards))]
    if problems := [result for result in results if isinstance(result, str)]:
        raise DataError("\n".join(problems))
    return results


def index_or_problem(shard: Path) -> Index | str:
    try:
        return index_shard(shard)
    except DataError as error:
        return str(error)


def index_shard(shard: Path) -> Index:
    rows, names = [], []
    try:
        with shard.open("rb") as file:
            for sample in samples_in(file, shard):
                if pair := image_and_label(sample, shard):
                    image, label = pair
                    rows.append((image.offset_data, image.size, read_label(file, label, shard)))
                    names.append(os.fsencode(image.name))
    except (OSError, ValueError, tarfile.TarError) as error:
        raise DataError(
            f"cannot read the shard {shard}: replace it with a whole, uncompressed tar ({error})"
        ) from None
    if not rows:
        raise DataError(
            f"{shard} holds no KEY.jpg beside a KEY.cls. If it is not a WebDataset shard, unpack it"
        )
    return np.array(rows, dtype=np.int64), np.array(names)


def samples_in(file: BinaryIO, shard: Path) -> Iterator[dict[str, Any]]:
    """As webdataset groups them, but with each file's header in place of its bytes."""
    from webdataset.tariterators import group_by_keys

    for members in archives_in(file):
        yield from group_by_keys(
            {"fname": member.name, "data": member, "__url__": str(shard)}
            for member in members
            if not member.isdir() and not any(map(is_hidden, Path(member.name).parts))
        )


def archives_in(file: BinaryIO) -> Iterator[list[tarfile.TarInfo]]:
    """The members of each tar in the file, since `cat` may have joined several."""
    start, size = 0, file.seek(0, os.SEEK_END)
    while start < size:
        file.seek(start)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            members, end = archive.getmembers(), archive.offset
        # tarfile takes a damaged, missing or zeroed header for the end.
        file.seek(end)
        tail = file.read(MAX_PADDING + 1)
        zeros = len(tail) - len(tail.lstrip(b"\0"))
        if zeros > MAX_PADDING:
            raise tarfile.ReadError(f"it is cut off: zeros follow byte {end}")
        if zeros < tarfile.BLOCKSIZE:
            raise tarfile.ReadError(f"it is cut off or damaged at byte {end}")
        yield members
        start = end + zeros


def image_and_label(sample: dict[str, Any], shard: Path) -> list[tarfile.TarInfo]:
    """Returns nothing for a stray file, such as a README."""
    members = [each for each in sample.values() if isinstance(each, tarfile.TarInfo)]
    images = [member for member in members if is_image(os.path.basename(member.name))]
    labels = [member for member in members if member.name.lower().endswith(".cls")]
    if not (pair := images + labels):
        return []
    if not labels or not images:
        problem = (
            f"has no {'.cls file' if images else 'image'} next to it. Add that if it is missing, "
            "pack with tar --sort=name if it lies elsewhere, or unpack a tar that is no shard"
        )
    elif "cls" not in sample:
        problem = "has a dot in its key, where WebDataset ends the key. Rename such files"
    elif len(pair) > 2:
        problem = f"shares its key with {pair[1].name}. Keep one image and one .cls for each key"
    elif not all(member.isfile() for member in pair):
        problem = "or its .cls file is a link. Pack with tar --dereference --hard-dereference"
    else:
        return pair
    raise DataError(f"{pair[0].name} in {shard} {problem}")


def read_label(file: BinaryIO, member: tarfile.TarInfo, shard: Path) -> int:
    file.seek(member.offset_data)
    text = file.read(member.size).decode("utf-8-sig", "replace").strip()
    if not text.isdecimal() or int(text) >= MAX_CLASSES:
        raise DataError(
            f"{member.name} in {shard} holds {text[:40]!r}, "
            f"and not a class number from 0 to {MAX_CLASSES - 1}"
        )
    return int(text)
