"""The behavior that `main` and the shared consoles give every command."""

import errno
import io
import logging
import os
import signal
import sys
import warnings

import pytest
from rich.progress import Progress, TextColumn
from rich.table import Table

from hsrblocks import cli, load_model
from hsrblocks.cli.app import EscapingConsole, console
from hsrblocks.cli.process import TERMINATION_SIGNALS
from hsrblocks.errors import InputError
from hsrblocks.paths import write_atomically
from hsrblocks.terminal import escape_control_characters

RAW_NAME = "a\x1b[2J\x9b\udcffµ"
ESCAPED_NAME = r"a\x1b[2J\x9b\xffµ"


@pytest.fixture
def run_main(monkeypatch):
    """Return a function that runs a command body under `main`, and returns the exit code."""

    def run_command(body):
        monkeypatch.setattr(cli, "app", lambda: sys.exit(body() and 0))
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code or 0

    return run_command


@pytest.fixture(params=TERMINATION_SIGNALS, ids=lambda member: member.name)
def signal_number(request):
    previous_handler = signal.signal(request.param, signal.SIG_DFL)
    yield request.param
    signal.signal(request.param, previous_handler)


def test_escape_control_characters_keeps_printable_text():
    text = "Zürich 東京 ± C:\\data\u00a0x"
    assert escape_control_characters(text) == text
    assert escape_control_characters("a\r\n\t\x7f\u202e") == r"a\r\n\t\x7f\u202e"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (InputError(f"{RAW_NAME}\n: invalid"), rf"{ESCAPED_NAME}\n: invalid"),
        (OSError(errno.ENOSPC, "No space left on device", RAW_NAME), f"{ESCAPED_NAME}: No space left on device"),
        (
            UnicodeEncodeError("utf-8", RAW_NAME, 6, 7, "surrogates not allowed"),
            f"{ESCAPED_NAME}: not valid UTF-8; rename the file or directory",
        ),
    ],
    ids=["input_error", "full_disk", "non_utf8_name"],
)
def test_main_prints_error_as_one_escaped_line(run_main, capsys, error, expected):
    def raise_error():
        raise error

    assert run_main(raise_error) == 1
    assert capsys.readouterr().err == f"error: {expected}\n"


def test_main_escapes_traceback(run_main, capsys, monkeypatch):
    def raise_error():
        raise RuntimeError(RAW_NAME)

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # restores it after the test
    with pytest.raises(RuntimeError) as caught:
        run_main(raise_error)
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert capsys.readouterr().err.endswith(f"RuntimeError: {ESCAPED_NAME}\n")


def test_main_escapes_log_messages_and_warnings(run_main, caplog):
    formatted_warnings = []

    def emit_diagnostics():
        logging.getLogger("other_library").warning("%s: 100%%", RAW_NAME)
        formatted_warnings.append(warnings.formatwarning(RAW_NAME, UserWarning, "missing.py", 1))

    assert run_main(emit_diagnostics) == 0
    assert caplog.messages == [f"{ESCAPED_NAME}: 100%"]
    assert formatted_warnings == [f"missing.py:1: UserWarning: {ESCAPED_NAME}\n"]


def test_main_reports_full_disk_on_standard_output(run_main, capsys, monkeypatch):
    class FullDisk(io.RawIOBase):
        def writable(self):
            return True

        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    stdout = io.TextIOWrapper(io.BufferedWriter(FullDisk()))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert run_main(lambda: print("scores")) == 1
    assert capsys.readouterr().err == "error: standard output: No space left on device\n"
    assert stdout.closed


def test_main_removes_temporary_files_on_repeated_signal(run_main, signal_number, tmp_path):
    completed_cleanups = []

    def write_until_signal():
        with write_atomically(tmp_path / "out.txt") as temporary_path:
            temporary_path.touch()
            try:
                signal.raise_signal(signal_number)
            finally:
                signal.raise_signal(signal_number)
                completed_cleanups.append(signal_number)

    assert run_main(write_until_signal) == 128 + signal_number
    assert completed_cleanups == [signal_number]
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal_number) == signal.SIG_DFL


def test_main_keeps_ignored_signal_ignored(run_main, signal_number):
    signal.signal(signal_number, signal.SIG_IGN)
    assert run_main(lambda: signal.raise_signal(signal_number)) == 0


def test_console_escapes_text_and_table_cells(capsys):
    table = Table("Name")
    table.add_row(RAW_NAME)
    console.print(f"{RAW_NAME}\nsecond line", table)
    stdout = capsys.readouterr().out
    assert stdout.startswith(f"{ESCAPED_NAME}\nsecond line")
    assert stdout.count(ESCAPED_NAME) == 2


def test_console_escapes_progress_description_but_not_cursor_movement(capsys, monkeypatch):
    monkeypatch.setattr(EscapingConsole, "is_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    column = TextColumn("{task.description}", markup=False)
    with Progress(column, console=EscapingConsole(stderr=True), transient=True) as progress:
        progress.add_task(RAW_NAME)
    stderr = capsys.readouterr().err
    assert r"a\x1b[" in stderr  # the column crops the rest
    assert "\x1b[2J" not in stderr
    assert "\x1b[2K" in stderr  # erases the line
    assert r"\x1b[2K" not in stderr


@pytest.mark.skipif(sys.platform != "linux", reason="requires a file system that accepts any bytes in a name")
def test_load_model_reports_non_utf8_path(tmp_path):
    path = tmp_path / os.fsdecode(b"\xff.safetensors")
    path.touch()
    with pytest.raises(InputError, match="not valid UTF-8; rename"):
        load_model(path)
