"""All that needs a GPU, in under ten minutes: tests, compute-sanitizer, training, and the step beside PyTorch's.

Each part has a time limit, and one that fails does not stop the others. The table and each part's log go to --out.
"""

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from turns import KILONET, records

from kilonet.cores import core_count

REPOSITORY = Path(__file__).parents[1]
PYTEST = sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"
TOTAL_S = 570
SANITIZED_TESTS = "tests/trainer/cuda/test_networks.py", "tests/trainer/cuda/test_step.py", "-k", "updates or buckets"
FED_STEPS = 60
DEMO_TOP1 = 90


class PartError(Exception):
    """With what the table should say."""


class AbsentError(Exception):
    """The part's tool is not installed, which is no failure."""


class Check:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.rows: list[tuple[str, str, str, str]] = []
        self._end = time.monotonic() + TOTAL_S
        self._part_end, self._log = self._end, scratch / "log"
        self._step: dict[str, Any] = {}
        self._shape = "--batch", options.batch, "--image-size", options.image_size, "--device", options.device

    def parts(self) -> dict[str, tuple[Callable[[], str], int]]:
        """With their limits in seconds. The quick ones come first, so that a slow machine loses the least."""
        return {
            "step": (self.step, 90),
            "profile": (self.profile, 1),
            "eager": (partial(self.beside_pytorch, 1.3), 60),
            "training": (self.training, 60),
            "jpegs": (self.fed_by_jpegs, 90),
            "tests": (self.tests, 180),
            "compile": (partial(self.beside_pytorch, 1.0, "--compile", self.options.compile_mode), 240),
            "memcheck": (partial(self.sanitize, "memcheck"), 90),
            "racecheck": (partial(self.sanitize, "racecheck"), 90),
        }

    def attempt(self, name: str) -> None:
        (part, limit_s), start = self.parts()[name], time.monotonic()
        self._part_end, self._log = min(start + limit_s, self._end), self.options.out / f"{name}.log"
        self._log.write_text("")
        try:
            verdict, details = "passed", part()
        except AbsentError as error:
            verdict, details = "not run", str(error)
        except PartError as error:
            verdict, details = "FAILED", str(error)
        except Exception as error:
            verdict, details = "FAILED", f"{type(error).__name__}: {error}"
        self.rows.append((name, verdict, f"{time.monotonic() - start:.0f}", details))
        print(f"{name}: {verdict}", file=sys.stderr, flush=True)

    def table(self) -> str:
        rows = [("Part", "Verdict", "Seconds", "Result"), ("---",) * 4, *self.rows]
        return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows)

    def step(self) -> str:
        output = self._run(*KILONET, "bench", "step", self.options.model, *self._shape, "--profile", "--json")
        (self.options.out / "profile.json").write_text(output)
        step = self._step = json.loads(output)
        shape = f"{self.options.model}, batch {self.options.batch} at {self.options.image_size} px"
        return f"{step['images_per_s']:,.0f} images/s: {shape}, on {step['device']}"

    def profile(self) -> str:
        kernels, limits, times = self._our_step()["kernels"], self._our_step()["limits"], Counter[str]()
        for kernel in kernels:
            times[kernel["kernel"]] += kernel["ms"]
        least_ms = sum(max(kernel["compute_ms"], kernel["memory_ms"]) for kernel in kernels)
        return (
            f"{times.total():.1f} ms in kernels, against {least_ms:.1f} at {limits['flops_per_s'] / 1e12:.1f} TFLOP/s "
            f"and {limits['bytes_per_s'] / 1e12:.2f} TB/s: "
        ) + ", ".join(f"{name} {ms:.1f}" for name, ms in times.most_common(5))

    def beside_pytorch(self, target: float, *flags: str) -> str:
        script = REPOSITORY / "benchmarks/torch_step.py"
        peer = json.loads(self._run(self.options.torch_python, script, self.options.model, *self._shape, *flags))
        details = f"PyTorch {peer['version']}: {peer['images_per_s']:,.0f} images/s"
        if not self._step:
            raise PartError(f"{details}, and kilonet has no figure")
        ratio = self._step["images_per_s"] / peer["images_per_s"]
        return _judged(ratio >= target, f"{details}; kilonet is {ratio:.2f} times as fast, and the target is {target}")

    def training(self) -> str:
        run = self.scratch / "demo"
        self._run(*KILONET, "demo", "-n", 1, "--out", run, "--device", self.options.device)
        top1 = records(run, "val")[-1]["top1"]
        return _judged(top1 >= DEMO_TOP1, f"the demo reaches {top1:.1f}% top-1, and must reach {DEMO_TOP1}%")

    def fed_by_jpegs(self) -> str:
        options, run = self.options, self.scratch / "fed"
        data = options.data or _write_stand_ins(self.scratch / "jpegs", FED_STEPS * options.batch)
        recipe = f"batch={options.batch}", f"micro_batch={options.batch}", f"image_size={options.image_size}"
        self._run(
            *(*KILONET, "train", options.model, "--data", data, "--out", run, "--device", options.device),
            *("--stop-after", FED_STEPS, *recipe, "log_every=10", "optimizer.lr=0.01"),
        )
        warm = records(run, "train")[1:]
        rate, waiting = (statistics.median(record[key] for record in warm) for key in ("images_per_s", "data_wait"))
        source = "the JPEGs of --data" if options.data else "generated 500 x 375 JPEGs"
        return f"{rate:,.0f} images/s from {source} on {core_count()} cores, waiting {waiting:.0%} of the time"

    def tests(self) -> str:
        return _passed_tests(self._run(*PYTEST, "-n", min(core_count(), 8)))

    def sanitize(self, tool: str) -> str:
        sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
        if not sanitizer:
            raise AbsentError("compute-sanitizer is not installed")
        output = self._run(sanitizer, "--tool", tool, "--error-exitcode", 1, *PYTEST, *SANITIZED_TESTS)
        return f"no error in {_passed_tests(output)}"

    def _our_step(self) -> dict[str, Any]:
        if not self._step:
            raise PartError("the step did not run")
        return self._step

    def _run(self, *command: object) -> str:
        """Returns the standard output."""
        seconds = self._part_end - time.monotonic()
        if seconds <= 0:
            raise PartError(f"the ten minutes were spent; run it alone with --only {self._log.stem}")
        with self._log.open("a") as log, tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(
                list(map(str, command)), stdout=output, stderr=log, cwd=REPOSITORY, start_new_session=True
            )
            try:
                status = process.wait(seconds)
            except subprocess.TimeoutExpired:
                raise PartError(f"stopped after {seconds:.0f} s") from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # so that nothing of it shares the GPU with the next part
                output.seek(0)
                log.write(text := output.read())
        if status:
            raise PartError(f"exit status {status}: {''.join(self._log.read_text().strip().splitlines()[-1:])}")
        return text


def _judged(is_good: bool, details: str) -> str:
    if not is_good:
        raise PartError(details)
    return details


def _passed_tests(output: str) -> str:
    passed = re.search(r"(\d+) passed", output)
    return _judged(passed is not None, f"{passed[1]} tests on the GPU" if passed else "every test was skipped")


def _write_stand_ins(root: Path, images: int) -> Path:
    """Class folders of links to a few textures, of about the size in pixels and in bytes of ImageNet's files."""
    generator, originals = np.random.default_rng(0), [root / f"texture-{number}" for number in range(16)]
    root.mkdir()
    for path in originals:
        noise = Image.fromarray(generator.integers(0, 256, (140, 190, 3), np.uint8))
        noise.resize((500, 375), Image.Resampling.BILINEAR).save(path, "JPEG", quality=88)
    for split, count in (("train", images), ("val", len(originals))):
        for number in range(count):
            link = root / "data" / split / str(number % len(originals)) / f"{number}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(originals[number % len(originals)])
    return root / "data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has torchvision")
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), help="photographs to feed the step with")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--only", nargs="+", metavar="PART", help="as the table names them")
    parser.add_argument("--compile-mode", default="default", help="for torch.compile")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--device", default="cuda", help="another serves only to try this script")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(options, Path(scratch))
        if unknown := set(options.only or ()) - set(check.parts()):
            parser.error(f"--only: {min(unknown)} is none of {', '.join(check.parts())}")
        for name in options.only or check.parts():
            check.attempt(name)
    (options.out / "table.md").write_text(check.table())
    print(check.table(), end="")
    sys.exit(any(verdict == "FAILED" for _, verdict, _, _ in check.rows))


if __name__ == "__main__":
    main()
