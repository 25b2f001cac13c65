import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kronfit.cli.printing import show_text
from kronfit.text import command_line, option, plain


def python(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, **options)


def test_light_commands_load_neither_scipy_nor_pandas():
    code = (
        "import sys; from kronfit.cli import main\n"
        "for words in (['--help'], ['glmm', '--help'], ['plan', '64', '256', '--n', '5']):\n"
        "    assert main(words) == 0\n"
        "assert not {'scipy', 'pandas', 'pyarrow'} & set(sys.modules)"
    )
    with python(code) as process:
        assert b"unique" in process.communicate()[0]
    assert process.returncode == 0


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "kronfit", "plan", "5", "4"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_ends_a_call_that_python_cannot_interrupt():
    code = (
        "import signal; from kronfit.cli.printing import stopping_at_once\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with stopping_at_once(): print('started', flush=True); sum(range(10**12))"
    )
    with python(code) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == -signal.SIGINT
        finally:
            process.kill()


def test_labels_cannot_steer_the_terminal(capsys):
    show_text("\x1b[2J[bold]a\nb")
    assert capsys.readouterr().out == "\\x1b[2J[bold]a\nb\n"


def test_advice_is_given_in_flags():
    def advice():
        return f"Pass {option('missing', 'drop')}, {option('decimal', ',')} or {option('trials')}."

    assert advice() == 'Pass missing="drop", decimal="," or trials=.'
    with command_line():
        assert advice() == "Pass --missing drop, --decimal , or --trials."


def test_json_has_no_nan():
    assert plain({1: [float("nan"), float("inf"), 0.5]}) == {"1": [None, None, 0.5]}


def test_example_replaces_nothing(run):
    run("example")
    assert len(Path("income.csv").read_text().splitlines()) == 48 * 81 + 1
    assert "exists" in run("example", code=2).err
