"""A tiny data set, in each layout that the recipe reads."""

import io
import tarfile

import numpy as np
from PIL import Image

CLASSES = 7
TRAIN_IMAGES, VAL_IMAGES = 56, 17  # a short last batch, and unequal shares for the ranks


def picture(label, seed=0):
    """A noisy corner of the colour cube, in a size of its own."""
    generator = np.random.default_rng(seed)
    noise = generator.integers(100, size=(*generator.integers(20, 40, size=2), 3))
    return Image.fromarray((noise + [150 * (label >> bit & 1) for bit in range(3)]).astype("uint8"))


def write_folders(root, suffix="JPEG"):
    for split, count in (("train", TRAIN_IMAGES), ("val", VAL_IMAGES)):
        for index in range(count):
            path = root / split / f"class{index % CLASSES}" / f"{index}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture(index % CLASSES, seed=count + index).save(path)
    return root


def flatten_validation(folder):
    """Returns the rows of Kaggle's solution, header first."""
    rows = [["ImageId", "PredictionString"]]
    for path in sorted(folder.glob("val/*/*")):
        rows.append([path.stem, f"{path.parent.name} 1 2 30 40 {path.parent.name} 5 6 70 80 "])
        path.rename(folder / "val" / path.name)
    return rows


def as_csv(rows, delimiter=",", newline="\n"):
    return "".join(delimiter.join(row) + newline for row in rows)


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def write_shards(folder):
    """The folder's images in the same order, in three training shards and one for validation."""
    import webdataset

    root = folder.parent / "shards"
    root.mkdir()
    for split, name in (("train", "train"), ("val", "validation")):
        pattern = str(root / f"tiny-{name}-%02d.tar")
        with webdataset.ShardWriter(pattern, maxcount=20, verbose=0) as writer:
            for path in sorted(folder.glob(f"{split}/*/*")):
                label = int(path.parent.name.removeprefix("class"))
                sample = {"jpg": path.read_bytes(), "cls": label, "json": {"label": label}}
                writer.write({"__key__": f"{split}{path.stem}", **sample})
    return root
