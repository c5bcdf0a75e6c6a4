"""Logistic regression on a timm model's frozen features. Prints its top-1 accuracy for each class."""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


@torch.inference_mode()
def features(model: torch.nn.Module, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    images = ImageFolder(folder, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
    return torch.cat([model(x) for x, _ in DataLoader(images, 32)]).numpy(), np.array(images.targets)


def main() -> None:
    data, model = Path(sys.argv[1]), timm.create_model(sys.argv[2], pretrained=True, num_classes=0).eval()
    training, (x, labels) = features(model, data / "train"), features(model, data / "val")
    balanced = LogisticRegression(max_iter=2000, class_weight="balanced")
    regressions = {
        "regression": LogisticRegression(max_iter=2000),
        "tuned regression": GridSearchCV(balanced, {"C": np.logspace(-3, 2, 6)}, scoring="balanced_accuracy", cv=3),
    }
    hits = {name: regression.fit(*training).predict(x) == labels for name, regression in regressions.items()}
    top1 = {name: [100 * is_hit[labels == c].mean() for c in np.unique(labels)] for name, is_hit in hits.items()}
    print(json.dumps(top1))


if __name__ == "__main__":
    main()
