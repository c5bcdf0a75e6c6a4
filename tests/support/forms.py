"""One small set, written in each form in which ImageNet is published. Each writer returns the path for --data."""

import io
import json
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io
import webdataset

from tests.support.datasets import COLOURS, jpeg, write_tar

WNIDS = ("n01440764", "n02102040", "n03445777")
DEVKIT_IDS = (3, 1, 2)
# Each sample is (name, bytes, label).
TRAIN = [
    (f"{wnid}_{index}.JPEG", jpeg(colour, [0, label, index]), label)
    for label, (wnid, colour) in enumerate(zip(WNIDS, COLOURS, strict=True))
    for index in range(4 + label)
]
VAL = [
    (f"ILSVRC2012_val_{number:08d}.JPEG", jpeg(list(COLOURS)[label], [1, number]), label)
    for number, label in enumerate((2, 0, 1, 2, 1, 0, 2), start=1)
]


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for number, (name, content) in enumerate(files.items()):
            archive.writestr(name, content, zipfile.ZIP_DEFLATED if number % 2 else zipfile.ZIP_STORED)
    return path


def write_zip_without_flags(path, files):
    """Writes a zip as macOS and Linux's zip do: its names are UTF-8, without the flag that says so."""
    stand_ins = {name: f"<{number}".ljust(len(name.encode()), "~") for number, name in enumerate(files)}
    content = write_zip(path, {stand_ins[name]: image for name, image in files.items()}).read_bytes()
    for name, stand_in in stand_ins.items():
        content = content.replace(stand_in.encode(), name.encode())
    path.write_bytes(content)
    return path


def shuffled(items):
    return random.Random(0).sample(list(items), len(items))


def by_class(samples, prefix="", below=""):
    return {f"{prefix}{WNIDS[label]}/{below}{name}": image for name, image, label in samples}


def flat(samples, prefix=""):
    return {prefix + name: image for name, image, _ in shuffled(samples)}


def listed(samples, prefix=""):
    return "".join(f"{prefix}{name} {label}\n" for name, _, label in samples)


def class_tars(scratch):
    return {
        f"{WNIDS[label]}.tar": write_tar(scratch / ".class", flat([s for s in TRAIN if s[2] == label])).read_bytes()
        for label in (2, 0, 1)
    }


def devkit_files(prefix=""):
    rows = [*sorted(zip(DEVKIT_IDS, WNIDS, (0, 0, 0), strict=True)), (4, "n00001740", 3)]
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("num_children", "O")])})
    truth = "".join(f"{DEVKIT_IDS[label]}\n" for _, _, label in VAL).encode()
    return {f"{prefix}meta.mat": meta.getvalue(), f"{prefix}ILSVRC2012_validation_ground_truth.txt": truth}


def kaggle_files():
    rows = [f"{name[:-5]},{WNIDS[label]} 85 1 499 272 {WNIDS[label]} 1 2 3 4 \n" for name, _, label in shuffled(VAL)]
    return {
        **by_class(TRAIN, "ILSVRC/Data/CLS-LOC/train/"),
        **flat(VAL, "ILSVRC/Data/CLS-LOC/val/"),
        **flat(VAL, "ILSVRC/Data/CLS-LOC/test/"),
        "ILSVRC/Annotations/CLS-LOC/val/ILSVRC2012_val_00000001.xml": "<annotation/>",
        "ILSVRC/ImageSets/CLS-LOC/val.txt": "ILSVRC2012_val_00000001 1\n",
        "LOC_val_solution.csv": "ImageId,PredictionString\n" + "".join(rows),
        "LOC_train_solution.csv": "ImageId,PredictionString\n",
        "LOC_synset_mapping.txt": "".join(f"{wnid} some, words\n" for wnid in WNIDS),
    }


def tiny_files(prefix=""):
    return {
        **by_class(TRAIN, f"{prefix}train/", "images/"),
        **{f"{prefix}val/images/val_{number}.JPEG": image for number, (_, image, _) in enumerate(VAL)},
        f"{prefix}val/val_annotations.txt": "".join(
            f"val_{number}.JPEG\t{WNIDS[label]}\t0\t32\t44\t62\n" for number, (_, _, label) in enumerate(VAL)
        ),
        f"{prefix}train/{WNIDS[0]}/{WNIDS[0]}_boxes.txt": "",
        f"{prefix}wnids.txt": "\n".join(WNIDS[::-1]),
    }


def folders(root):
    return write_files(root, by_class(TRAIN, "train/") | by_class(VAL, "val/"))


def official(root):
    write_tar(root / "ILSVRC2012_img_train.tar", class_tars(root))
    write_tar(root / "ILSVRC2012_img_val.tar", flat(VAL))
    write_tar(root / "ILSVRC2012_devkit_t12.tar.gz", devkit_files("ILSVRC2012_devkit_t12/data/"))
    for other in ("ILSVRC2012_img_train_t3.tar", "ILSVRC2012_bbox_val_v3.tgz", "ILSVRC2012_img_test_v10102019.tar"):
        write_tar(root / other, {})
    return root


def official_tar_beside_sorted_validation(root):
    return write_files(official(root), by_class(VAL, "val/"))


def official_half_unpacked(root):
    tars = {f"ILSVRC2012_img_train/{name}": content for name, content in class_tars(root).items()}
    del tars[f"ILSVRC2012_img_train/{WNIDS[0]}.tar"]
    unpacked = by_class(TRAIN[:5], "ILSVRC2012_img_train/")
    return write_files(root, tars | unpacked | flat(VAL, "val/") | devkit_files("ILSVRC2012_devkit_t12/data/"))


def later_devkit(root):
    mapping = "".join(f"{wnid} {number} some_name\n" for number, wnid in sorted(zip(DEVKIT_IDS, WNIDS, strict=True)))
    truth = devkit_files()["ILSVRC2012_validation_ground_truth.txt"]
    devkit = {"devkit/data/map_clsloc.txt": mapping, "devkit/data/ILSVRC2015_clsloc_validation_ground_truth.txt": truth}
    return write_files(root, by_class(TRAIN, "train/") | flat(VAL, "val/") | devkit)


def kaggle(root):
    return write_files(root, kaggle_files())


def kaggle_from_within(root):
    return kaggle(root) / "ILSVRC/Data/CLS-LOC"


def kaggle_zip(root):
    return write_zip(root / "imagenet-object-localization-challenge.zip", kaggle_files())


def tiny(root):
    return write_files(root, tiny_files())


def tiny_zip_in_a_folder(root):
    return write_zip(root / "tiny-imagenet-200.zip", tiny_files("tiny-imagenet-200/")).parent


def imagenette(root):
    files = by_class(shuffled(TRAIN), "imagenette2-160/train/") | by_class(VAL, "imagenette2-160/val/")
    return write_tar(root / "imagenette2-160.tgz", files | {"imagenette2-160/.DS_Store": b"", "._imagenette2-160": b""})


def webdataset_shards(root):
    for word, samples in (("train", TRAIN), ("validation", VAL)):
        with webdataset.ShardWriter(str(root / f"imagenet1k-{word}-%04d.tar"), maxcount=4, verbose=0) as writer:
            for name, image, label in samples:
                writer.write({"__key__": name[:-5], "jpg": image, "cls": label, "json": {"label": label}})
    return root


def write_parquet(path, samples, label_of=lambda label: label, names=None):
    images = [{"bytes": image, "path": name} for name, image, _ in samples]
    table = pa.table({"image": images, "label": [label_of(label) for _, _, label in samples]})
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table.replace_schema_metadata(names and {"huggingface": json.dumps(features)}), path, 3)


def parquet(root, **options):
    write_parquet(root / "data/train-00000-of-00002.parquet", TRAIN[:8], **options)
    write_parquet(root / "data/train-00001-of-00002.parquet", TRAIN[8:], **options)
    write_parquet(root / "data/validation-00000-of-00001.parquet", VAL, **options)
    return root


def parquet_with_names(root):
    return parquet(root, names=WNIDS)


def parquet_of_strings(root):
    return parquet(root, label_of=WNIDS.__getitem__)


def lists(root):
    files = flat(TRAIN + VAL, "images/")
    return write_files(root, files | {"train.txt": listed(TRAIN, "images/"), "val.txt": listed(VAL, "images/")})


def caffe_lists(root):
    train = "".join(f"{WNIDS[label]}/{name} {label}\n" for name, _, label in TRAIN)
    return write_files(
        root, by_class(TRAIN, "train/") | flat(VAL, "val/") | {"train.txt": train, "val.txt": listed(VAL)}
    )


def darknet_lists(root):
    files = {"labels.list": "\n".join(WNIDS)}
    for name, samples in (("train.list", TRAIN), ("valid.list", VAL)):
        images = {f"pictures/{name[0]}{number}.{WNIDS[s[2]]}.jpg": s[1] for number, s in enumerate(samples)}
        files |= images | {name: "".join(f"{root / path}\n" for path in images)}
    return write_files(root, files)


NAMED = (
    *(folders, official, official_tar_beside_sorted_validation, official_half_unpacked, later_devkit, imagenette),
    *(kaggle, kaggle_from_within, kaggle_zip, tiny, tiny_zip_in_a_folder),
    *(parquet_with_names, parquet_of_strings, caffe_lists, darknet_lists),
)
UNNAMED = (webdataset_shards, parquet, lists)
