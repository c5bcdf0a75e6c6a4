"""The command's entry point."""

from kilonet_workers.supervision import signals


def main() -> None:
    # The imports take about a second, in which a scheduler's warning would otherwise kill the rank.
    signals.hold()
    from kilonet_workers.cli.app import run

    run()
