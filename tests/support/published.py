"""Small rebuilds of published data sets. Each writer returns the path for --data, and which image has which class.

The layouts are those that torchvision's `datasets` modules read, that the Kaggle competitions describe, and that
Hugging Face's "Create an image dataset" and Roboflow's exports show.
"""

import io
import json
from itertools import count

import numpy as np
import scipy.io

from tests.support.datasets import jpeg, write_tar
from tests.support.forms import write_files, write_zip


class Rebuild:
    """Collects one data set's files. Every image has unique bytes, which identify its true class and split."""

    def __init__(self, *classes):
        self.classes, self.files, self._numbers = classes, {}, count()
        self.truth = {"train": {}, "val": {}}

    def samples(self, each=4):
        """Returns `each` samples of every class, as (number from 1, class index, class name)."""
        return [
            (position + 1, position % len(self.classes), self.classes[position % len(self.classes)])
            for position in range(each * len(self.classes))
        ]

    def add(self, path, split=None, name=None):
        self.files[path] = image = jpeg("red", [7, next(self._numbers)])
        if split:
            self.truth[split][image] = name
        return path

    def lines(self, path, lines):
        self.files[path] = "".join(f"{line}\n" for line in lines).encode()

    def written(self, root):
        return write_files(root, self.files), self.truth


def cifar10(root):
    made = Rebuild("airplane", "automobile", "bird")
    for split, folder in (("train", "train"), ("val", "test")):
        for number, _, name in made.samples():
            made.add(f"cifar10/{folder}/{name}/{number:04}.png", split, name)
    made.lines("cifar10/labels.txt", made.classes)
    return write_tar(root / "cifar10.tgz", made.files), made.truth


def _food101():
    made = Rebuild("apple_pie", "baby_back_ribs", "baklava")
    for split, word, start in (("train", "train", 1000), ("val", "test", 2000)):
        paths = sorted(f"{name}/{start + number}" for number, _, name in made.samples())
        for path in paths:
            made.add(f"food-101/images/{path}.jpg", split, path.partition("/")[0])
        made.lines(f"food-101/meta/{word}.txt", paths)
        by_class = {name: [path for path in paths if path.startswith(name)] for name in made.classes}
        made.lines(f"food-101/meta/{word}.json", [json.dumps(by_class)])
    made.lines("food-101/meta/classes.txt", made.classes)
    made.lines("food-101/meta/labels.txt", (name.replace("_", " ").capitalize() for name in made.classes))
    made.lines("food-101/README.txt", ["Food-101 Data Set"])
    return made


def food101(root):
    return _food101().written(root)


def food101_as_downloaded(root):
    made = _food101()
    return write_tar(root / "food-101.tar.gz", made.files), made.truth


def cub200(root):
    made, top = Rebuild("001.Black_footed_Albatross", "002.Laysan_Albatross", "003.Sooty_Albatross"), "CUB_200_2011"
    rows = [
        (number, index, f"{name}/{name[4:]}_{number:04}_{number + 70}.jpg") for number, index, name in made.samples()
    ]
    for _, index, path in rows:
        made.add(f"{top}/images/{path}", "train", made.classes[index])
    made.lines(f"{top}/images.txt", (f"{number} {path}" for number, _, path in rows))
    made.lines(f"{top}/image_class_labels.txt", (f"{number} {index + 1}" for number, index, _ in rows))
    made.lines(f"{top}/train_test_split.txt", (f"{number} {number % 2}" for number, _, _ in rows))
    made.lines(f"{top}/bounding_boxes.txt", (f"{number} 60.0 27.0 325.0 304.0" for number, _, _ in rows))
    made.lines(f"{top}/classes.txt", (f"{index + 1} {name}" for index, name in enumerate(made.classes)))
    made.lines(f"{top}/parts/parts.txt", ["1 back", "2 beak"])
    made.lines(f"{top}/attributes/certainties.txt", ["1 not visible", "2 guessing"])
    made.lines("attributes.txt", ["1 has_bill_shape::curved_(up_or_down)"])
    return made.written(root)


def oxford_pets(root):
    made, everything = Rebuild("Abyssinian", "american_bulldog", "basset_hound"), []
    for split, word, start in (("train", "trainval", 100), ("val", "test", 200)):
        rows = [
            f"{name}_{start + number} {index + 1} {1 + (index > 0)} {max(index, 1)}"
            for number, index, name in made.samples()
        ]
        for row in rows:
            made.add(f"images/{row.split()[0]}.jpg", split, row.rpartition("_")[0])
            made.add(f"annotations/trimaps/{row.split()[0]}.png")
            made.lines(f"annotations/xmls/{row.split()[0]}.xml", ["<annotation/>"])
        made.lines(f"annotations/{word}.txt", rows)
        everything += rows
    made.lines("annotations/list.txt", ["#Image CLASS-ID SPECIES BREED ID", "#ID: 1:37 Class ids", *everything])
    made.lines("images/Abyssinian_100.mat", ["MATLAB"])
    return made.written(root)


CARS = ("AM General Hummer SUV 2000", "Acura RL Sedan 2012", "Ram C-V Cargo Van Minivan 2012")


def matlab(**variables):
    scipy.io.savemat(file := io.BytesIO(), variables)
    return file.getvalue()


def stanford_cars(root):
    made, fields = Rebuild(*CARS[::-1]), ["bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "fname"]
    tables = {"train": "devkit/cars_train_annos.mat", "val": "cars_test_annos_withlabels.mat"}
    for split, folder in (("train", "cars_train"), ("val", "cars_test")):
        rows = [(n, n + 1, n + 20, n + 30, index + 1, f"{n:05}.jpg") for n, index, _ in made.samples()]
        for row in rows:
            made.add(f"{folder}/{row[-1]}", split, made.classes[row[-2] - 1])
        made.files[tables[split]] = matlab(annotations=np.array(rows, [(name, "O") for name in fields]))
    unlabelled = np.array([(*row[:4], row[5]) for row in rows], [(name, "O") for name in fields if name != "class"])
    made.files["devkit/cars_test_annos.mat"] = matlab(annotations=unlabelled)
    made.files["devkit/cars_meta.mat"] = matlab(class_names=np.array(made.classes, object))
    made.lines("devkit/train_perfect_preds.txt", (row[-2] for row in rows))
    return made.written(root)


def stanford_cars_in_folders(root):
    made = Rebuild(*CARS)
    for split, word in (("train", "train"), ("val", "test")):
        for number, _, name in made.samples():
            made.add(f"car_data/car_data/{word}/{name}/{number:05}.jpg", split, name)
        made.lines(f"anno_{word}.csv", (f"{n:05}.jpg,{n},116,569,375,{index + 1}" for n, index, _ in made.samples()))
    made.lines("names.csv", made.classes)
    return made.written(root)


PLACES = ("a/airfield", "a/apartment_building/outdoor", "b/bakery/shop", "c/church/outdoor")


def places365(root, folder="data_256"):
    made = Rebuild(*PLACES)
    for number, _, name in made.samples():
        made.add(f"{folder}/{name}/{number:08}.jpg", "train", name)
        made.add(f"val_256/Places365_val_{number:08}.jpg", "val", name)
    made.lines("places365_train_standard.txt", (f"/{name}/{n:08}.jpg {index}" for n, index, name in made.samples()))
    made.lines("places365_val.txt", (f"Places365_val_{n:08}.jpg {index}" for n, index, _ in made.samples()))
    made.lines("places365_test.txt", ["Places365_test_00000001.jpg"])
    made.lines("categories_places365.txt", (f"/{name} {index}" for index, name in enumerate(made.classes)))
    return made.written(root)


def places365_as_torchvision_leaves_it(root):
    return places365(root, "data_256_standard")


def places365_images_alone(root):
    made = Rebuild(*PLACES)
    for number, _, name in made.samples():
        made.add(f"data_256/{name}/{number:08}.jpg", "train", name)
    return made.written(root)


def _coco(made, rows):
    return json.dumps(
        {
            "info": {},
            "images": [
                {"id": 50 + position, "file_name": path, "width": 30} for position, (path, _) in enumerate(rows)
            ],
            "annotations": [
                {"id": position, "image_id": 50 + position, "category_id": row[1]} for position, row in enumerate(rows)
            ][::-1],
            "categories": [{"id": index, "name": name.rpartition("_")[2]} for index, name in enumerate(made.classes)],
        }
    )


def inaturalist2021(root):
    made = Rebuild(
        *(f"{index:05}_Animalia_Annelida_{name}" for index, name in enumerate(("terrestris", "spallanzanii", "bombyx")))
    )
    for split, word in (("train", "train_mini"), ("val", "val")):
        rows = [(made.add(f"{word}/{name}/{word}-{n:x}.jpg", split, name), index) for n, index, name in made.samples()]
        made.lines(f"{word}.json", [_coco(made, rows)])
    made.add("public_test/a1.jpg")
    return made.written(root)


def inaturalist2018(root):
    made = Rebuild("Hermodice carunculata", "Sabella spallanzanii", "Acer rubrum")
    for split in ("train", "val"):
        paths = (
            (f"train_val2018/{('Animalia', 'Plantae')[index // 2]}/{index}/{split[0]}{n:x}.jpg", index)
            for n, index, _ in made.samples()
        )
        rows = [(made.add(path, split, made.classes[index]), index) for path, index in paths]
        made.lines(f"{split}2018.json", [_coco(made, rows)])
    return made.written(root)


def gtsrb(root):
    made, header = Rebuild(*(f"{index:05}" for index in range(12))), "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2"
    for index, name in enumerate(made.classes):
        files = [made.add(f"GTSRB/Final_Training/Images/{name}/00000_{n:05}.ppm", "train", name) for n in range(2)]
        rows = (f"{file.rpartition('/')[2]};29;30;5;6;24;25;{index}" for file in files)
        made.lines(f"GTSRB/Final_Training/Images/{name}/GT-{name}.csv", [f"{header};ClassId", *rows])
    rows = [(f"{number:05}.ppm;{number + 50};54;6;5;48;49", index) for number, index, _ in made.samples(1)]
    for row, index in rows:
        made.add(f"GTSRB/Final_Test/Images/{row[:9]}", "val", made.classes[index])
    made.lines("GTSRB/Final_Test/Images/GT-final_test.test.csv", [header, *(row for row, _ in rows)])
    made.lines("GT-final_test.csv", [f"{header};ClassId", *(f"{row};{index}" for row, index in rows)])
    return made.written(root)


def gtsrb_from_kaggle(root):
    made, header = Rebuild(*map(str, range(12))), "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path"
    for split, word, each in (("train", "Train", 2), ("val", "Test", 1)):
        paths = (
            (f"Train/{name}/{n:05}.png" if split == "train" else f"Test/{n:05}.png", name)
            for n, _, name in made.samples(each)
        )
        made.lines(
            f"{word}.csv", [header, *(f"27,26,5,5,22,20,{name},{made.add(path, split, name)}" for path, name in paths)]
        )
    signs = (f"{made.add(f'Meta/{name}.png')},{name},1,0" for name in made.classes)
    made.lines("Meta.csv", ["Path,ClassId,ShapeId,ColorId", *signs])
    return made.written(root)


def kaggle_dog_breeds(root):
    made = Rebuild("boston_bull", "dingo", "pekinese")
    for number, _, name in made.samples():
        made.add(f"train/{number * 7919:032x}.jpg", "train", name)
    made.add("test/000621fb3cbb32d8935728e48679680e.jpg")
    made.lines("labels.csv", ["id,breed", *(f"{number * 7919:032x},{name}" for number, _, name in made.samples())])
    made.lines(
        "sample_submission.csv", ["id,boston_bull,dingo,pekinese", "000621fb3cbb32d8935728e48679680e,0.3,0.3,0.3"]
    )
    return write_zip(root / "dog-breed-identification.zip", made.files), made.truth


def kaggle_cassava(root):
    made = Rebuild("0", "1", "2")
    for number, _, name in made.samples():
        made.add(f"train_images/{1000 + number}.jpg", "train", name)
    made.add("test_images/2216849948.jpg")
    made.lines("train.csv", ["image_id,label", *(f"{1000 + number}.jpg,{name}" for number, _, name in made.samples())])
    made.lines("sample_submission.csv", ["image_id,label", "2216849948.jpg,4"])
    made.lines("label_num_to_disease_map.json", [json.dumps({"0": "Blight", "1": "Streak", "2": "Mottle"})])
    made.lines("train_tfrecords/ld_train00-1338.tfrec", ["x"])
    return made.written(root)


def kaggle_cifar10(root):
    made = Rebuild("frog", "truck", "deer")
    for number, _, name in made.samples():
        made.add(f"train/{number}.png", "train", name)
        made.add(f"test/{number}.png")
    made.lines("trainLabels.csv", ["id,label", *(f"{number},{name}" for number, _, name in made.samples())])
    made.lines("sampleSubmission.csv", ["id,label", *(f"{number},cat" for number, _, _ in made.samples())])
    return made.written(root)


def kaggle_dogs_vs_cats(root):
    made = Rebuild("cat", "dog")
    for number, _, name in made.samples(6):
        made.add(f"train/{name}.{number // 2}.jpg", "train", name)
        made.add(f"test1/{number}.jpg")
    made.lines("sampleSubmission.csv", ["id,label", "1,0"])
    return made.written(root)


def kaggle_scenes(root):
    made = Rebuild("buildings", "forest", "sea")
    for number, _, name in made.samples():
        made.add(f"seg_train/seg_train/{name}/{number}.jpg", "train", name)
        made.add(f"seg_test/seg_test/{name}/{number + 50}.jpg", "val", name)
        made.add(f"seg_pred/seg_pred/{number + 100}.jpg")
    return made.written(root)


def roboflow(root):
    made = Rebuild("paper", "rock", "scissors")
    for split, word in (("train", "train"), ("val", "valid"), (None, "test")):
        rows = ["filename, Unlabeled, paper, rock, scissors"]
        for number, index, name in made.samples():
            made.add(f"{word}/IMG_{number}_jpg.rf.{word}.jpg", split, name)
            rows.append(
                f"IMG_{number}_jpg.rf.{word}.jpg, 0, " + ", ".join(str(int(column == index)) for column in range(3))
            )
        made.lines(f"{word}/_classes.csv", rows)
    made.lines("README.roboflow.txt", ["This dataset was exported via roboflow.com"])
    return write_zip(root / "rock-paper-scissors.v1i.multiclass.zip", made.files), made.truth


def hugging_face(root):
    made = Rebuild("golden retriever", "chihuahua", "bengal, spotted")
    for split, word in (("train", "train"), ("val", "test")):
        for number, _, name in made.samples():
            made.add(f"data/{word}/images/{number:04}.png", split, name)
    rows = [(f"images/{number:04}.png", name) for number, _, name in made.samples()]
    made.lines("data/train/metadata.csv", ["file_name,text,label", *(f'{path},"a, b","{name}"' for path, name in rows)])
    made.lines("data/test/metadata.jsonl", (json.dumps({"label": name, "file_name": path}) for path, name in rows))
    made.lines("README.md", ["# A data set"])
    return made.written(root)


ALL = (
    *(cifar10, food101, food101_as_downloaded, cub200, oxford_pets, stanford_cars, stanford_cars_in_folders),
    *(places365, places365_as_torchvision_leaves_it, places365_images_alone, inaturalist2021, inaturalist2018),
    *(gtsrb, gtsrb_from_kaggle, kaggle_dog_breeds, kaggle_cassava, kaggle_cifar10, kaggle_dogs_vs_cats, kaggle_scenes),
    *(roboflow, hugging_face),
)
