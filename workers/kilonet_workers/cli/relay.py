"""The entry point of the relay, the process that `train -n` turns into. Its arguments are a plan and a command."""

import json
import sys

from kilonet.errors import InputError
from kilonet_workers.cli.streams import outlive_readers, write_or_drop
from kilonet_workers.cli.terminal import complain, exit_at_once, show_cursor
from kilonet_workers.distributed.exit_status import lines_for, status_for
from kilonet_workers.distributed.mpiexec import Mpiexec
from kilonet_workers.distributed.supervision import signals
from kilonet_workers.distributed.supervision.relay import DEAD_HELPER, Plan, Relay, Terminal


def main() -> None:
    outlive_readers()
    plan = Plan(*json.loads(sys.argv[1]))
    plan = plan._replace(mpiexec=plan.mpiexec and Mpiexec(*plan.mpiexec))
    relay = Relay(plan.mpiexec, sys.argv[2:], Terminal(write_or_drop, show_cursor, exit_at_once))
    if plan.run or plan.slots:
        status = _run_with_restarts(plan, relay)
    else:
        status, cause, _ = relay.run(plan.ranks)
        if cause == DEAD_HELPER:  # a rank or mpiexec has already printed any other cause
            complain(cause)
    signals.hold()
    sys.exit(status)


def _run_with_restarts(plan: Plan, relay: Relay) -> int:
    # Imported late, because these need most of kilonet, and a plain `-n` should cost little memory.
    from kilonet_workers.cli.console import logging_to_console
    from kilonet_workers.run.restarts import supervise

    try:
        with logging_to_console():
            return supervise(plan, relay)
    except (InputError, OSError) as error:
        complain(*lines_for(error))
        return status_for(error)


if __name__ == "__main__":
    main()
