"""The command-line entry point."""

import os
import signal
import sys

from pipeline.errors import PipelineError, Stopped
from pipeline.utils.logging import escape_control_chars
from pipeline.utils.thread_waiting import build_waiting_defaults

_CONFIG_DIR_FLAGS = ("--config-dir", "-cd")


def _dispatch_command(arguments: list[str]) -> None:
    from pipeline import run
    from pipeline.settings.compose import SweepRequiredError

    if "--help" in arguments or "-h" in arguments:
        from pipeline.settings.help import format_help

        print(format_help(arguments), end="")
        return
    if not any(argument.startswith("-") and not argument.startswith(_CONFIG_DIR_FLAGS) for argument in arguments):
        try:
            run(arguments)
            return
        except SweepRequiredError:
            arguments = ["-m", *arguments]

    from pipeline.sweep import run_under_hydra

    run_under_hydra(arguments)


def run_command(arguments: list[str]) -> int:
    """Return the exit code."""
    try:
        _dispatch_command(arguments)
    except PipelineError as error:
        # Under a launcher every rank raises the same error, so only local rank 0 prints it.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(escape_control_chars(str(error) if error.exit_code != 1 else f"Error: {error}"), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("\nStopped. Repeat the same command to resume.", file=sys.stderr)
        return Stopped.exit_code
    except BrokenPipeError:  # for example with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.update(build_waiting_defaults())  # interactive generation runs torch in this process
    os.environ.pop("WANDB_SERVICE", None)  # a parent process's service would keep a killed run's id in use
    sys.exit(run_command(sys.argv[1:]))


if __name__ == "__main__":
    main()
