"""timm's side of from_scratch.py: trains with timm's model, transforms, optimiser and schedule, and prints the top-1.

A GPU computes under bf16 autocast. The images are decoded once, before training.
"""

import argparse
import json
import random
from itertools import islice
from typing import Any

import timm
import torch
from timm.data import create_transform
from timm.data.loader import fast_collate
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder


class Decoded(Dataset):
    def __init__(self, folder: str, transform: Any) -> None:
        self.samples, self.transform = list(ImageFolder(folder)), transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        picture, label = self.samples[index]
        return self.transform(picture), label


def loaders(options: argparse.Namespace) -> tuple[DataLoader, DataLoader]:
    """The training and validation batches, as uint8."""
    recipe = options.recipe
    images = {"input_size": recipe["image_size"], "interpolation": recipe["interpolation"], "use_prefetcher": True}
    crop = create_transform(is_training=True, scale=recipe["augment"]["crop_scale"], color_jitter=None, **images)
    training = DataLoader(
        Decoded(f"{options.data}/train", crop),
        recipe["batch"],
        shuffle=True,
        drop_last=True,
        collate_fn=fast_collate,
        num_workers=options.workers,
        persistent_workers=options.workers > 0,
        multiprocessing_context="fork" if options.workers else None,  # so that they share the decoded images
    )
    crop_fraction = recipe["image_size"] / (recipe["val_resize"] + 0.5)  # timm rounds the resized side down
    validation = ImageFolder(f"{options.data}/val", create_transform(crop_pct=crop_fraction, **images))
    return training, DataLoader(validation, recipe["batch"], collate_fn=fast_collate)


def train(options: argparse.Namespace) -> float:
    recipe, device = options.recipe, torch.device(options.device)
    torch.set_num_threads(options.threads)
    torch.manual_seed(recipe["seed"])
    random.seed(recipe["seed"])
    training, validation = loaders(options)
    classes = len(validation.dataset.classes)
    model = timm.create_model(recipe["model"], num_classes=classes, drop_path_rate=recipe["stochastic_depth"])
    model.to(device, memory_format=torch.channels_last)
    lr, weight_decay = recipe["optimizer"]["lr"], recipe["optimizer"]["weight_decay"]
    optimizer = create_optimizer_v2(model, "adamw", lr, weight_decay, fused=True)
    total = recipe["max_batches"] or recipe["epochs"] * len(training)
    warmup = min(round(recipe["schedule"]["warmup_epochs"] * len(training)), total // 2)
    schedule = CosineLRScheduler(optimizer, total - warmup, warmup_t=warmup, warmup_prefix=True, t_in_epochs=False)
    mean, std = (255 * torch.tensor(recipe[key], device=device).view(3, 1, 1) for key in ("mean", "std"))

    def logits_of(images: torch.Tensor) -> torch.Tensor:
        x = ((images.to(device) - mean) / std).contiguous(memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return model(x).float()

    batches = (batch for _ in range(total) for batch in training)
    for step, (images, labels) in enumerate(islice(batches, total)):
        schedule.step_update(step)
        optimizer.zero_grad()
        labels, smoothing = labels.to(device), recipe["label_smoothing"]
        torch.nn.functional.cross_entropy(logits_of(images), labels, label_smoothing=smoothing).backward()
        optimizer.step()
    model.eval()
    with torch.inference_mode():
        hits = sum((logits_of(images).argmax(1).cpu() == labels).sum().item() for images, labels in validation)
    return 100 * hits / len(validation.dataset)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("recipe", type=json.loads, help="kilonet's recipe, as JSON")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    print(json.dumps({"top1": train(parser.parse_args())}))
