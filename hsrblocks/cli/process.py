"""Process-wide behavior that `main` applies to every command: signals, diagnostics and error reports."""

import logging
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType, TracebackType
from typing import Any

from hsrblocks.errors import HsrblocksError
from hsrblocks.terminal import escape_control_characters

TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def exit_on_termination_signals() -> Iterator[None]:
    """Convert SIGTERM and SIGHUP to `SystemExit`, so that context managers remove their temporary files.

    A signal that is ignored, as under `nohup`, or that already has a handler is left unchanged.
    """
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for signal_number in TERMINATION_SIGNALS:
                if signal.getsignal(signal_number) == signal.SIG_DFL:
                    signal.signal(signal_number, _raise_system_exit)
                    stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield


@contextmanager
def escape_diagnostics() -> Iterator[None]:
    """Escape the control characters in every log message and Python warning, including those of other libraries."""
    create_record = logging.getLogRecordFactory()
    format_warning = warnings.formatwarning

    def create_escaped_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = create_record(*args, **kwargs)
        with suppress(TypeError, ValueError):  # logging itself reports a malformed format string
            record.msg = escape_control_characters(record.getMessage())
            record.args = ()
        return record

    def format_escaped_warning(*args: Any, **kwargs: Any) -> str:
        return escape_control_characters(format_warning(*args, **kwargs), keep_newlines=True)

    logging.setLogRecordFactory(create_escaped_record)
    warnings.formatwarning = format_escaped_warning
    try:
        yield
    finally:
        logging.setLogRecordFactory(create_record)
        warnings.formatwarning = format_warning


@contextmanager
def report_errors() -> Iterator[None]:
    """Print an error that the user can correct as one line on standard error, and exit with code 1."""
    try:
        try:
            yield
        finally:
            _flush_stdout()
    except (HsrblocksError, OSError, UnicodeEncodeError) as error:
        print(f"error: {escape_control_characters(_describe_error(error))}", file=sys.stderr)
        sys.exit(1)
    except Exception:
        sys.excepthook = _print_escaped_traceback
        raise


def _raise_system_exit(signal_number: int, _frame: FrameType | None) -> None:
    # A closing terminal sends SIGHUP twice, and the second one must not interrupt the cleanup.
    if not isinstance(sys.exception(), SystemExit):
        sys.exit(128 + signal_number)


def _flush_stdout() -> None:
    """Raise a pending write error now. At interpreter exit, it would be printed as an ignored exception."""
    if sys.stdout is None:
        return
    try:
        sys.stdout.flush()
    except OSError as error:
        with suppress(OSError):
            sys.stdout.close()  # discards the buffer
        raise OSError(error.errno, error.strerror, "standard output") from error


def _describe_error(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError) and error.encoding == "utf-8":  # raised by GDAL for a file name
        return f"{error.object}: not valid UTF-8; rename the file or directory"
    if isinstance(error, OSError) and error.filename and not error.filename2:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _print_escaped_traceback(_type: type, error: BaseException, _traceback: TracebackType | None) -> None:
    sys.stderr.write(escape_control_characters("".join(traceback.format_exception(error)), keep_newlines=True))
