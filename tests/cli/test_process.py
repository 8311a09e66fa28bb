"""What needs a real process: signals, pipes and terminals."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import fake_cli
import pytest
from fake_model import smol_folder

PATIENCE = 60  # seconds


@contextmanager
def running(command, *arguments, folder=None, **settings):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, fake_cli.__file__, command, folder or smol_folder(), *arguments],
        # A test run in the background ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams | settings,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, marker):
    data = b""
    while marker not in data:
        assert select.select([descriptor], [], [], PATIENCE)[0], data
        chunk = os.read(descriptor, 4096)
        assert chunk, data
        data += chunk
    return data


def test_ctrl_c_ends_generate_without_a_traceback():
    with running("generate", "Hello", "--ignore-eos") as process:
        read_until(process.stdout.fileno(), b"Hi")
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out[-1:], err) == (130, b"\n", b"Preparing [weights]...\n")


def test_a_piped_prompt_is_the_same_however_it_was_saved():
    def answer(prompt):
        options = "-", "--raw", "--json", "--max-new-tokens", "1"
        with running("generate", *options, stdin=subprocess.PIPE) as process:
            out, err = process.communicate(prompt, PATIENCE)
        return json.loads(out)["prompt_tokens"] if out else err

    assert answer(b"\xef\xbb\xbfa \r\nb") == answer(b"a \nb")
    assert b"not valid Unicode at character 1" in answer(b"a\xff")


def test_a_closed_pipe_is_quiet():
    with running("generate", "Hello", "--ignore-eos") as process:
        read_until(process.stdout.fileno(), b"Hi")
        process.stdout.close()
        process.wait(PATIENCE)
        assert process.stderr.read() == b"Preparing [weights]...\n"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_job_that_was_stopped_resumes(tmp_path, ending):
    folder, out = fake_cli.smol_checkpoint(tmp_path), tmp_path / "out"
    prompts = b"".join(b"%d\n" % number for number in range(80))
    arguments = "generate", "--input", "-", "--max-new-tokens", "1", "--seed", "1", "--top-k", "9"
    settings = {"folder": folder, "stdin": subprocess.PIPE}
    with running(*arguments, "--out", out, **settings) as process:
        process.stdin.write(prompts)  # and the pipe stays open, so the job cannot end
        process.stdin.flush()
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.01)
        process.send_signal(ending)
        assert process.wait(PATIENCE) in (-signal.SIGKILL, 130)
    assert 0 < out.read_bytes().count(b"\n") < 80
    with running(*arguments, "--out", out, "--resume", **settings) as process:
        assert process.communicate(prompts, PATIENCE)[1].endswith(b"[80 rows]\n")
    with running(*arguments, **settings) as process:
        assert process.communicate(prompts, PATIENCE)[0] == out.read_bytes()


def test_characters_that_the_locale_lacks_are_replaced():
    with running("generate", "Hello", env=os.environ | {"PYTHONIOENCODING": "ascii"}) as process:
        assert process.communicate(timeout=PATIENCE)[0] == b"[bold]Hi[/bold] :smile: ?\n"


def test_chat_on_a_terminal_survives_ctrl_c_and_a_message_too_long():
    terminal, other_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
    environment = os.environ | {"TERM": "xterm"}
    with running("chat", "--ignore-eos", env=environment, **streams) as process:
        assert b"Preparing [weights] " in read_until(terminal, b"> ")
        os.write(terminal, b"Hello\n")
        read_until(terminal, b"[bold]Hi[/bold]")
        process.send_signal(signal.SIGINT)
        assert b"[interrupted]" in read_until(terminal, b"> ")
        os.write(terminal, b"1" * 1100 + b"\n")
        assert b"error: the prompt has" in read_until(terminal, b"> ")
        os.write(terminal, b"\x04")
        assert process.wait(PATIENCE) == 0
    os.close(terminal)
    os.close(other_end)
