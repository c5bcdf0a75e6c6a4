"""PyTorch's side of step.py: channels-last, a fused SGD, and autocast for bf16.

The model is timm's of that name, except for those that kilonet defines as torchvision does.
"""

import argparse
import json
import math
import re
import sys
import time

import timm
import torch
import torchvision

TORCHVISIONS = re.compile(r"alexnet|vgg\d+(_bn)?|resnet\d+")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--precision", choices=["auto", "bf16"], default="auto", help="auto is float32 on the CPU")
    parser.add_argument("--compile", metavar="MODE", help="one of torch.compile's modes; eager without it")
    parser.add_argument("--contiguous", action="store_true", help="N,C,H,W, and not channels-last")
    options = parser.parse_args()
    device_type = torch.device(options.device).type
    on_gpu = device_type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit(
            f"PyTorch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use this driver or finds no GPU"
        )
    torch.backends.cudnn.benchmark = True
    layout = torch.contiguous_format if options.contiguous else torch.channels_last
    placement = {"device": options.device, "memory_format": layout}
    create = torchvision.models.get_model if TORCHVISIONS.fullmatch(options.model) else timm.create_model
    model = create(options.model).to(**placement)
    sgd = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4, fused=True)
    images = torch.randn(options.batch, 3, options.image_size, options.image_size).to(**placement)
    labels = torch.randint(1000, (options.batch,), device=options.device)

    def loss_of(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device_type, torch.bfloat16, enabled=on_gpu or options.precision == "bf16"):
            return torch.nn.functional.cross_entropy(model(images), labels)

    forward = torch.compile(loss_of, mode=options.compile) if options.compile else loss_of

    def seconds_for(updates: int) -> float:
        start = time.perf_counter()
        for _ in range(updates):
            sgd.zero_grad()
            forward(images, labels).backward()
            sgd.step()
        if on_gpu:
            torch.cuda.synchronize(options.device)
        return time.perf_counter() - start

    seconds_for(4 if on_gpu else 2)
    steps = max(math.ceil(5 / seconds_for(1)), 3)
    images_per_s = steps * options.batch / seconds_for(steps)
    blas = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
    kernels = "cuDNN" if on_gpu else f"oneDNN and {blas and blas[1]}, with {torch.backends.cpu.get_cpu_capability()}"
    print(json.dumps({"images_per_s": images_per_s, "version": torch.__version__, "kernels": kernels}))


if __name__ == "__main__":
    main()
