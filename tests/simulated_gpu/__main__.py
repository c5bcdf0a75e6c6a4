"""Runs a command on the simulated GPU: python -m tests.simulated_gpu kilonet doctor"""

import argparse
import os

from kilonet.host.cache import CACHE_VARIABLE
from tests.simulated_gpu import cubins
from tests.simulated_gpu.machine import CARDS, Machine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--card", choices=CARDS, default=Machine.card)
parser.add_argument("--gpus", type=int, default=Machine.gpus)
parser.add_argument("--no-execute", action="store_true", help="check launches and follow memory, but run no kernel")
parser.add_argument("--journal", type=os.path.abspath, help="a file for each allocation, launch and NCCL call")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
if not options.command:
    parser.error("give a command to run")
machine = Machine(card=options.card, gpus=options.gpus, executes=not options.no_execute, journal=options.journal)
own_cache = {CACHE_VARIABLE: str(cubins.CACHE)}
os.execvpe(options.command[0], options.command, os.environ | machine.environment() | own_cache)
