"""PyTorch's side of epoch.py: an epoch of imagenette-64 under DistributedDataParallel, one thread a rank."""

import argparse
import json
import tempfile
import time

import torch
import torchvision
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler, Subset
from torchvision import transforms

RANKS, MICRO_BATCH, SIZE, LR = 2, 32, 64, 0.05


def train(rank: int, options: argparse.Namespace, rendezvous_folder: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{rendezvous_folder}/store", rank=rank, world_size=RANKS)
    layout = torch.contiguous_format if options.contiguous else torch.channels_last
    crops = {
        "train": [transforms.RandomResizedCrop(SIZE, (0.35, 1)), transforms.RandomHorizontalFlip()],
        "val": [transforms.Resize(int(SIZE / 0.875)), transforms.CenterCrop(SIZE)],
    }
    training, validation = (
        torchvision.datasets.ImageFolder(
            f"{options.data}/{split}", transforms.Compose([*crop, transforms.PILToTensor()])
        )
        for split, crop in crops.items()
    )
    normalize = transforms.Normalize((123.7, 116.3, 103.5), (58.4, 57.1, 57.4))
    network = torchvision.models.resnet18(num_classes=len(training.classes), zero_init_residual=True)
    model = torch.nn.parallel.DistributedDataParallel(
        network.to(memory_format=layout), gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
    )
    forward = torch.compile(model, mode=options.compile) if options.compile else model
    sgd = torch.optim.SGD(model.parameters(), LR, momentum=0.9, nesterov=True, weight_decay=5e-4, fused=True)
    batches = DataLoader(training, MICRO_BATCH, sampler=DistributedSampler(training, drop_last=True), drop_last=True)

    def update(images: torch.Tensor, labels: torch.Tensor, lr: float) -> None:
        sgd.param_groups[0]["lr"] = lr
        sgd.zero_grad()
        scores = forward(normalize(images.float()).contiguous(memory_format=layout))
        torch.nn.functional.cross_entropy(scores, labels, label_smoothing=0.1).backward()
        sgd.step()

    for _ in range(3):  # any compiling is left out of the time
        update(*next(iter(batches)), 0.0)
    start = time.perf_counter()
    for step, batch in enumerate(batches, start=1):
        update(*batch, LR * step / len(batches))
        if step == options.steps:
            break
    hits = torch.zeros(())
    if not options.steps:
        network.eval()
        with torch.inference_mode():
            for images, labels in DataLoader(Subset(validation, range(rank, len(validation), RANKS)), 128):
                hits += (network(normalize(images.float()).contiguous(memory_format=layout)).argmax(1) == labels).sum()
    distributed.all_reduce(hits)
    if rank == 0:
        seconds, top1 = time.perf_counter() - start, 100 * hits.item() / len(validation)
        print(json.dumps({"seconds": seconds, "images_per_s": step * RANKS * MICRO_BATCH / seconds, "top1": top1}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--contiguous", action="store_true")
    parser.add_argument("--compile", metavar="MODE")
    parser.add_argument("--steps", type=int, help="stop after this many steps, without validating")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (parser.parse_args(), folder), RANKS)
