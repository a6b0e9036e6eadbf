"""The `commsat` command."""

import signal
import sys

from commsat._native import run_command


def main() -> None:
    # Python's own handler would not run until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(run_command(sys.executable, ["commsat", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
