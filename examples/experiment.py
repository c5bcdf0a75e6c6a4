"""Trains from Python. Run it with `python experiment.py`, or with `mpirun -n 2 python experiment.py`."""

import mine
import net

import kilonet

run = kilonet.train(
    "small.yaml",
    data="photos",
    out="runs/python",
    overrides={"model": net.model, "model_args.width": 24, "loss": mine.focal},
    callbacks=[mine.EarlyStopping(patience=2)],
)
if run.rank == 0:
    print(f"top-1 {run.metrics['top1']:.1f}% after {run.step} steps")
    run.model.save("net.safetensors")
