"""Small data sets of real image files."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import REPOSITORY, need

COLOURS = {"blue": (40, 60, 200), "green": (40, 200, 60), "red": (200, 40, 60)}

TINY_RECIPE = """\
model:
  - {type: convolutional, filters: 8, size: 3, padding: same, batch_norm: true, activation: leaky}
  - {type: maxpool, size: 2}
  - {type: dropout, probability: 0.2}
  - {type: convolutional, filters: 16, size: 3, stride: 2, activation: relu}
  - {type: avgpool}
  - {type: connected, outputs: classes}
image_size: 16
epochs: 3
batch: 12
micro_batch: 3
label_smoothing: 0.1
log_every: 1
optimizer: {name: sgd, lr: 0.1, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {name: cosine, warmup_epochs: 0.5}
"""


def jpeg(colour, seed):
    generator = np.random.default_rng(seed)
    pixels = generator.normal(COLOURS[colour], 40, (*generator.integers(20, 40, 2), 3))
    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG")
    return encoded.getvalue()


def write_folders(root, train=(16, 16, 16), val=(3, 2, 2)):
    for offset, (split, counts) in enumerate({"train": train, "val": val}.items()):
        for label, (colour, count) in enumerate(zip(COLOURS, counts, strict=True)):
            for index in range(count):
                (root / split / colour).mkdir(parents=True, exist_ok=True)
                (root / split / colour / f"{index:02d}.JPEG").write_bytes(jpeg(colour, [offset, label, index]))
    return root


def write_tagged(root, train=48, val=30):
    """Images that are bright in each colour that they have as a label. Returns the validation images' targets."""
    generator = np.random.default_rng(0)
    for split, count in {"train": train, "val": val}.items():
        (root / split).mkdir(parents=True)
        targets, rows = generator.random((count, 3)) < (0.5, 0.3, 0.2), ["image,labels"]
        for index, row in enumerate(targets):
            pixels = generator.normal(generator.normal(80 + 80 * row[::-1], 35), 20, (20, 20, 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / split / f"{index:02}.png")
            rows.append(f"{split}/{index:02}.png,{' '.join(np.array(list(COLOURS))[row])}")
        (root / f"{split}.csv").write_text("\n".join(rows))
    (root / "dataset.yaml").write_text("{train: train.csv, val: val.csv, multi_label: true, label_separator: ' '}")
    return targets


def contents(split):
    """A split's (image bytes, label) pairs, in order."""
    return [(split.location(index).read(), int(split.labels[index])) for index in range(len(split))]


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


def copy_as_shards(folders, root, images_per_shard=20):
    root.mkdir(exist_ok=True)
    for split, shard_name in (("train", "train"), ("val", "validation")):
        files = sorted((folders / split).glob("*/*"))
        for start in range(0, len(files), images_per_shard):
            members = {}
            for file in files[start : start + images_per_shard]:
                key = f"{file.parent.name}_{file.stem}"
                members |= {
                    f"{key}.cls": b"%d" % list(COLOURS).index(file.parent.name),
                    f"{key}.jpg": file.read_bytes(),
                }
                members[f"{key}.json"] = b"{}"
            write_tar(root / f"colours1k-{shard_name}-{start:04d}.tar", members)
    return root


def shared(relative):
    """A file of the reference data that lies beside the checkout and may not be part of it."""
    path = REPOSITORY.parent / "shared" / relative
    if not (REPOSITORY.parent / "shared").is_dir():
        pytest.skip("needs the reference data in ../shared")
    need(path.exists(), f"the reference data ../shared/{relative}")
    return path
