"""Fashion-MNIST (Zalando Research, MIT licence), as tensors or as a folder of images.

python -m benchmarks.study.fashion_mnist FOLDER   # for examples/imagenet.py
"""

from __future__ import annotations

import argparse
import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.datasets import FashionMNIST
from tqdm import tqdm

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
DOWNLOAD_FOLDER = Path.home() / ".cache" / "layerwise"
DATA_HELP = "folder of the four IDX .gz files (default: Debian's package, else a download)"
CLASSES = (
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
)


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


def locate() -> Path:
    if DEBIAN_FOLDER.is_dir():
        return DEBIAN_FOLDER
    try:
        return Path(FashionMNIST(DOWNLOAD_FOLDER, download=True).raw_folder)
    except RuntimeError as error:
        raise SystemExit(
            f"{error}\nInstall Debian's dataset-fashion-mnist, or give its files with --data"
        ) from error


def read_idx(path: Path) -> Tensor:
    try:
        content = gzip.decompress(path.read_bytes())
        dimensions = content[3]
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
    except (OSError, EOFError, IndexError, struct.error, zlib.error) as error:
        raise SystemExit(f"cannot read {path} as a gzipped IDX file: {error}") from error
    values = bytearray(content[4 + 4 * dimensions :])
    if len(values) != math.prod(shape):
        raise SystemExit(f"{path} holds {len(values)} bytes, but its header says {shape}")
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)


def load(folder: Path | None) -> tuple[Split, Split]:
    """Returns the training and test sets, with images as bytes."""
    folder = folder or locate()
    train, test = (
        Split(
            read_idx(folder / f"{prefix}-images-idx3-ubyte.gz"),
            read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz").long(),
        )
        for prefix in ("train", "t10k")
    )
    return train, test


def write_images(split: Split, folder: Path) -> None:
    for name in CLASSES:
        (folder / name).mkdir(parents=True, exist_ok=True)
    for index, label in enumerate(tqdm(split.labels.tolist(), folder.name, unit="img")):
        image = Image.fromarray(split.images[index].numpy())
        image.save(folder / CLASSES[label] / f"{index:05}.png")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.study.fashion_mnist",
        description="Writes the training set to FOLDER/train and the test set to FOLDER/val.",
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--data", type=Path, help=DATA_HELP)
    args = parser.parse_args(argv)
    train, test = load(args.data)
    write_images(train, args.folder / "train")
    write_images(test, args.folder / "val")


if __name__ == "__main__":
    main()
