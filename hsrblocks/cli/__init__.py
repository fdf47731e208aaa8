"""The command-line interface, with one module per command. Importing a module registers its command on `app`."""

from hsrblocks.cli import benchmark, demo, evaluate, info, listing, study, tables, train, upscale  # noqa: F401
from hsrblocks.cli.app import app
from hsrblocks.cli.process import escape_diagnostics, exit_on_termination_signals, report_errors


def main() -> None:
    """Run the `hsrblocks` command with the arguments in `sys.argv`.

    Call it from a script after registering custom blocks or networks to make them available to every command.

    Raises:
        SystemExit: Always. The exit code is 0 on success and 2 for a usage error. An `HsrblocksError` or `OSError` is
            printed to standard error without a traceback, with exit code 1. SIGTERM and SIGHUP remove temporary files,
            and the exit code is 128 plus the signal number.

    Examples:
        >>> from contextlib import suppress
        >>> from unittest import mock
        >>> from hsrblocks.cli import main
        >>> with mock.patch("sys.argv", ["hsrblocks", "--help"]), suppress(SystemExit):
        ...     main()
        Usage: ...
    """
    with report_errors(), exit_on_termination_signals(), escape_diagnostics():
        app()
