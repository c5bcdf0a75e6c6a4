"""PyTorch's side of `kilonet bench loader`: ImageFolder and DataLoader, with torchvision's or timm's transforms."""

import argparse
import json
import time

import torch
from timm.data import create_transform
from timm.data.loader import fast_collate
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, transforms

BATCH = 32
WARM_UP_BATCHES = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--bytes", action="store_true", help="leave the images as uint8, to normalise on the GPU")
    parser.add_argument("--a1", action="store_true", help="timm's uint8 loader, with the A1 procedure's augmentation")
    options = parser.parse_args()
    torch.set_num_threads(1)
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    finish = [transforms.PILToTensor()] if options.bytes else [transforms.ToTensor(), normalise]
    augment = [transforms.RandomResizedCrop(options.image_size), transforms.RandomHorizontalFlip()]
    transform, collate = transforms.Compose(augment + finish), None
    if options.a1:  # what timm's create_loader gives its workers; its prefetcher would then normalise on the GPU
        settings = {"auto_augment": "rand-m7-mstd0.5-inc1", "interpolation": "bicubic", "use_prefetcher": True}
        transform, collate = create_transform(options.image_size, is_training=True, **settings), fast_collate
    images = datasets.ImageFolder(options.folder, transform)
    # One endless epoch, so that the workers are never started again.
    endless = RandomSampler(images, num_samples=10**9)
    batches = iter(DataLoader(images, BATCH, sampler=endless, num_workers=options.workers, collate_fn=collate))
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < options.seconds:
        count += len(next(batches)[0])
    print(json.dumps({"images_per_s": count / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
