"""Runs everything that needs a GPU: tests, compute-sanitizer, training, and a timing against PyTorch.

Each part has a time limit, and one that fails does not stop the others. The table and each part's log go to --out. A
later run replaces the rows of the parts that it repeats, and results.jsonl keeps them all.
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
from contextlib import suppress
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

import checkout
from checkout import REPOSITORY
from harness import KILONET, records

# Each part's time limit in seconds, allowing for a cold kernel cache. The quick parts come first.
LIMITS_S = {
    "doctor": 120,
    "step": 180,
    "profile": 10,
    "eager": 180,
    "training": 90,
    "jpegs": 120,
    "tests": 420,
    "compile": 600,
    "memcheck": 420,
    "racecheck": 900,
}
# These are compared with the step, which must therefore be timed in the same run.
NEED_THE_STEP = ("profile", "eager", "compile")
NEED_PYTEST = ("tests", "memcheck", "racecheck")

PYTEST = sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--no-simulated-gpu", "-p", "no:cacheprovider"
# Only these are collected, as other files import packages that the GPU's machine may lack.
GPU_TESTS = (
    "tests/trainer/backends/cuda",
    "tests/trainer/darknet/test_golden.py",
    "tests/trainer/graph/test_fixed_point.py",
    "tests/trainer/graph/test_tiny_gradients.py",
    "tests/trainer/runtime/test_criterion.py",
    "tests/workers/train/test_bitwise_identical.py",
)
# In a whole update, an overrun lands elsewhere in the one arena. The op tests give each tensor an allocation.
SANITIZED_TESTS = (
    *(
        f"tests/trainer/backends/cuda/test_{name}.py"
        for name in (
            "ops",
            "pointwise",
            "norms_and_tokens_kernels",
            "convolution",
            "fused_gemms",
            "networks",
            "attention",
            "groups",
            "epilogues",
            "images",
        )
    ),
    "tests/trainer/backends/cuda/test_step.py::test_buckets_add_up_to_the_whole_batch",
    "--few-examples",
)
MODELS = "resnet50", "deit_small_patch16_224", "convnext_tiny"
FED_STEPS = 60
A1_AUGMENTATION = "interpolation=bicubic", "augment={rand_magnitude: 7, mixup: 0.2, cutmix: 1.0, repeats: 3}"
DEMO_TOP1 = 90


class PartError(Exception):
    """A part failed. The message goes into the table."""


class AbsentError(Exception):
    """A part's tool is not installed, which does not count as a failure."""


class Row(NamedTuple):
    part: str
    verdict: str
    when: str
    seconds: str
    result: str


class Check:
    """Runs the parts. Each is the method of the same name, which returns the text for its row of the table."""

    def __init__(self, options: argparse.Namespace, scratch: Path, environment: dict[str, str]) -> None:
        self.options, self.scratch, self._environment = options, scratch, environment
        self._deadline, self._log = 0.0, scratch / "log"
        self._steps: dict[str, dict[str, Any]] = {}
        self._shape = "--batch", options.batch, "--image-size", options.image_size, "--device", options.device

    def attempt(self, name: str) -> Row:
        start = time.monotonic()
        self._deadline, self._log = start + self.options.patience * LIMITS_S[name], self.options.out / f"{name}.log"
        self._log.write_text("")
        try:
            verdict, details = "passed", getattr(self, name)()
        except AbsentError as error:
            verdict, details = "not run", str(error)
        except PartError as error:
            verdict, details = "FAILED", str(error)
        except Exception as error:
            verdict, details = "FAILED", f"{type(error).__name__}: {error}"
        print(f"{name}: {verdict}", file=sys.stderr, flush=True)
        return Row(name, verdict, time.strftime("%F %R"), f"{time.monotonic() - start:.0f}", details)

    def doctor(self) -> str:
        output = self._run(*KILONET, "doctor")
        found = dict(re.findall(r"^(GPU 0|CUDA|self-test of GPU 0):? +(.*)", output, re.MULTILINE))
        if "GPU 0" not in found:
            raise PartError("no GPU was found")
        return f"{found['GPU 0']}; {found['CUDA']}; self-test {found['self-test of GPU 0']}"

    def step(self) -> str:
        for model in self.options.models:
            output = self._run(*KILONET, "bench", "step", model, *self._shape, "--profile", "--json")
            self._steps[model] = json.loads(output)
        (self.options.out / "profile.json").write_text(json.dumps(self._steps))
        speeds = "; ".join(f"{model}: {step['images_per_s']:,.0f} images/s" for model, step in self._steps.items())
        device = self._our_step(self.options.models[0])["device"]
        return f"{speeds}. Batch {self.options.batch} at {self.options.image_size} px, on {device}"

    def profile(self) -> str:
        return "; ".join(f"{model}: {_slowest_kernels(self._our_step(model))}" for model in self.options.models)

    def eager(self) -> str:
        return self._beside_pytorch(1.3)

    def compile(self) -> str:
        return self._beside_pytorch(1.0, "--compile", self.options.compile_mode)

    def training(self) -> str:
        run = self.scratch / "demo"
        self._run(*KILONET, "demo", "-n", 1, "--out", run, "--device", self.options.device)
        top1 = records(run, "val")[-1]["top1"]
        return _require(top1 >= DEMO_TOP1, f"the demo reaches {top1:.1f}% top-1, and must reach {DEMO_TOP1}%")

    def jpegs(self) -> str:
        options, run = self.options, self.scratch / "fed"
        data = options.data or _write_stand_ins(self.scratch / "jpegs", FED_STEPS * options.batch)
        val = () if options.data else ("--val", data / "val")  # the stand-ins' splits are copies of one another
        recipe = f"batch={options.batch}", f"micro_batch={options.batch}", f"image_size={options.image_size}"
        self._run(
            *(*KILONET, "train", options.models[0], "--data", data, *val, "--out", run, "--device", options.device),
            *("--stop-after", FED_STEPS, *recipe, "log_every=10", "optimizer.lr=0.01", *A1_AUGMENTATION),
        )
        warm = records(run, "train")[1:]
        throughput = statistics.median(record["images_per_s"] for record in warm)
        waiting = statistics.median(record["data_wait"] for record in warm)
        source = "the JPEGs of --data" if options.data else "generated 500 x 375 JPEGs"
        fed = f"{throughput:,.0f} images/s from {source} on {self._cores} cores, waiting {waiting:.0%} of the time"
        step = self._steps.get(options.models[0])
        return f"{fed}. That is {throughput / step['images_per_s']:.0%} of the step's own rate" if step else fed

    def tests(self) -> str:
        return _passed_tests(self._run(*PYTEST, *GPU_TESTS, "-n", min(self._cores, 8)))

    def memcheck(self) -> str:
        return self._sanitize("memcheck")

    def racecheck(self) -> str:
        return self._sanitize("racecheck")

    @cached_property
    def _cores(self) -> int:
        from kilonet.host.resources import core_count

        return core_count()

    def _beside_pytorch(self, target: float, *flags: str) -> str:
        """Times every model. The first must reach the target."""
        script, ratios, found = REPOSITORY / "benchmarks/torch_step.py", [], []
        for model in self.options.models:
            ours = self._our_step(model)["images_per_s"]
            peer = json.loads(self._run(self.options.torch_python, script, model, *self._shape, *flags))
            ratios.append(ours / peer["images_per_s"])
            found.append(
                f"{model}: {peer['images_per_s']:,.0f} images/s, and kilonet is {ratios[-1]:.2f} times as fast"
            )
        details = f"PyTorch {peer['version']}. {'; '.join(found)}. The first one's target is {target}"
        return _require(ratios[0] >= target, details)

    def _sanitize(self, tool: str) -> str:
        # CuPy makes calls that it expects to fail, and a real failure of one fails its test.
        options = "--tool", tool, "--report-api-errors", "no", "--target-processes", "application-only"
        command = _find_sanitizer(self.scratch / "sanitizer"), *options, "--error-exitcode", 1
        return f"no error in {_passed_tests(self._run(*command, *PYTEST, *SANITIZED_TESTS))}"

    def _our_step(self, model: str) -> dict[str, Any]:
        if model not in self._steps:
            raise PartError("the step failed")
        return self._steps[model]

    def _run(self, *command: object) -> str:
        """Runs a command within the current part's time limit, and returns its standard output."""
        with self._log.open("a") as log, tempfile.TemporaryFile("w+") as output:
            process = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=log,
                cwd=REPOSITORY,
                env=self._environment,
                start_new_session=True,
            )
            try:
                status = process.wait(self._deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise PartError(f"passed its time limit; try --only {self._log.stem} with more --patience") from None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # so that nothing of it shares the GPU with the next part
                process.wait()
                output.seek(0)
                log.write(text := output.read())
        if status:
            raise PartError(f"exit status {status}: {''.join(self._log.read_text().strip().splitlines()[-1:])}")
        return text


def _slowest_kernels(step: dict[str, Any]) -> str:
    kernels, limits, times = step["kernels"], step["limits"], Counter[str]()
    for kernel in kernels:
        times[kernel["kernel"]] += kernel["ms"]
    least_ms = sum(max(kernel["compute_ms"], kernel["memory_ms"]) for kernel in kernels)
    return (
        f"{times.total():.1f} ms in kernels, against {least_ms:.1f} at {limits['flops_per_s'] / 1e12:.1f} TFLOP/s "
        f"and {limits['bytes_per_s'] / 1e12:.2f} TB/s: "
    ) + ", ".join(f"{name} {ms:.1f}" for name, ms in times.most_common(5))


def _find_sanitizer(folder: Path) -> Path:
    """Returns the toolkit's compute-sanitizer, or else a copy of the wheel's in `folder`.

    The CUDA 12 wheel's cannot run in place: it is not executable, and its libraries are in another folder.
    """
    if found := shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin"):
        return Path(found)
    wheels = [*distributions(name="nvidia-cuda-sanitizer-api"), *distributions(name="nvidia-cuda-sanitizer-api-cu12")]
    if not wheels:
        raise AbsentError("compute-sanitizer is not installed; the nvidia-cuda-sanitizer-api wheels have it")
    folder.mkdir(exist_ok=True)
    for file in wheels[0].files or ():
        if file.parent.name in ("bin", "lib", "compute-sanitizer") and file.read_binary().startswith(b"\x7fELF"):
            Path(shutil.copy(file.locate(), folder)).chmod(0o755)
    return folder / "compute-sanitizer"


def _require(is_good: bool, details: str) -> str:
    if not is_good:
        raise PartError(details)
    return details


def _passed_tests(output: str) -> str:
    passed = re.search(r"(\d+) passed", output)
    return _require(passed is not None, f"{passed[1]} tests" if passed else "every test was skipped")


def _write_stand_ins(root: Path, images: int) -> Path:
    """Writes class folders of links to a few random JPEGs, each about the size of an ImageNet file."""
    import numpy as np
    from PIL import Image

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


def _table(results: Path) -> str:
    """Returns a Markdown table with each part's latest result."""
    latest = {row.part: row for row in (Row(**json.loads(line)) for line in results.read_text("utf-8").splitlines())}
    rows = [[name.title() for name in Row._fields], ["---"] * len(Row._fields)]
    rows += [latest[name] for name in LIMITS_S if name in latest]
    return "".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) + " |\n" for row in rows
    )


def _parts(only: list[str] | None) -> list[str]:
    wanted = set(only or LIMITS_S)
    return [name for name in LIMITS_S if name in wanted or (name == "step" and wanted & set(NEED_THE_STEP))]


def _file_or_name(text: str) -> str:
    """Makes a file's path absolute, because the parts run in the checkout's root and not the current folder."""
    return str(Path(text).absolute()) if Path(text).is_file() else text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", type=_file_or_name, default=sys.executable, help="one that has timm")
    parser.add_argument("--data", type=os.path.abspath, help="photographs to feed the step with")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--only", nargs="+", choices=LIMITS_S, metavar="PART", help=", ".join(LIMITS_S))
    parser.add_argument("--patience", type=float, default=1, help="multiplies each part's time limit")
    parser.add_argument("--wheels", type=Path, help="a folder with the packages that this environment lacks")
    parser.add_argument("--compile-mode", default="default", help="for torch.compile")
    parser.add_argument("--model", dest="models", nargs="+", type=_file_or_name, default=MODELS, help="those to time")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--device", default="cuda", help="another serves only to try this script")
    options = parser.parse_args()
    parts, results, verdicts = _parts(options.only), options.out / "results.jsonl", []
    extras = ["test"] if set(parts) & set(NEED_PYTEST) else []
    extras += ["mpi"] if "tests" in parts else []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            environment = checkout.environment(
                checkout.requirements(*extras), options.wheels, Path(scratch, "packages")
            )
        except checkout.MissingPackagesError as error:
            parser.exit(2, f"gpu-check: {error}\n")
        options.out.mkdir(parents=True, exist_ok=True)
        sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
        check = Check(options, Path(scratch), environment)
        for row in map(check.attempt, parts):
            verdicts.append(row.verdict)
            # Written after each part, so that losing the machine loses at most one result.
            with results.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row._asdict()) + "\n")
            (options.out / "table.md").write_text(_table(results), "utf-8")
    print(_table(results), end="")
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
