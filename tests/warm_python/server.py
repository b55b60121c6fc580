"""Imports torch once, and forks a process for each launcher that connects. It never computes, so forking is safe."""

import atexit
import contextlib
import fcntl
import functools
import gc
import importlib
import io
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
import types
from pathlib import Path

PRELOADED = ("sdpa_harness.runner.handler", "sdpa_harness.cli.run", "pytest")
PLUGINS = ("sdpa_harness", "sdpa_cases")
# Python or torch reads these as it starts, so a fork cannot follow a change in them.
READ_AT_START = ("PYTHON", "TORCH", "PYTORCH", "ATEN_", "OMP_NUM_THREADS", "LD_", "LC_", "LANG")
READ_LATER = ("PYTHONPATH", "TORCHINDUCTOR_CACHE_DIR")  # torch.compile sets the second in the process that calls it.
SOURCE_PATH = os.environ.pop("PYTHONPATH").split(os.pathsep)
LIBRARY_PATH = [entry for entry in sys.path[1:] if entry not in SOURCE_PATH]
MAX_DESCRIPTORS = 200


def settings(environ):
    return {name: value for name, value in environ.items() if name.startswith(READ_AT_START) and name not in READ_LATER}


SETTINGS = settings(os.environ)


def python_path(environ):
    return [entry for entry in environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def needs_cold_start(words, environ, folder):
    if not words or (words[0].startswith("-") and words[0] not in ("-c", "-m")):
        return True
    for entry in python_path(environ):
        shadows = any(Path(folder, entry, name).exists() for name in ("sitecustomize.py", "sdpa_harness", "torch"))
        if shadows and entry not in (*SOURCE_PATH, *LIBRARY_PATH):
            return True
    return settings(environ) != SETTINGS


def take_descriptors(received, numbers):
    """Gives each received descriptor the number that it had in the launcher."""
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def open_streams(unbuffered):
    sys.stdin = sys.__stdin__ = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        raw, errors = io.FileIO(descriptor, "w", closefd=False), getattr(sys, name).errors
        if unbuffered or name == "stderr":
            stream = io.TextIOWrapper(raw, errors=errors, write_through=True)
        else:
            stream = io.TextIOWrapper(io.BufferedWriter(raw), errors=errors)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def run_program(words):
    """Does what `python -m module`, `python -c code` or `python script` does."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if words[0] == "-m":
        sys.argv, sys.path[0] = words[1:], os.getcwd()
        runpy._run_module_as_main(words[1])
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], vars(main))
    else:
        main.__file__ = os.path.abspath(words[0])
        sys.argv, sys.path[0] = words, os.path.dirname(main.__file__)
        exec(compile(Path(words[0]).read_bytes(), main.__file__, "exec"), vars(main))


def run_and_exit(words):
    """Ends as Python does, but without tearing down the modules, which would take longer than most programs."""
    exit_code, interrupted = 0, False
    try:
        run_program(words)
    except SystemExit as request:
        exit_code = request.code or 0
        if not isinstance(exit_code, int):
            print(exit_code, file=sys.stderr)
            exit_code = 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        exit_code, interrupted = 1, isinstance(error, KeyboardInterrupt)
    threading._shutdown()
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    if interrupted:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(exit_code)


def relay_signals(launcher, pid):
    with contextlib.suppress(OSError):
        while number := launcher.recv(1):
            os.kill(pid, number[0])
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)  # The launcher is gone.


def serve(launcher):
    """Runs one launcher's program in a child, and tells the launcher how it ended."""
    received = socket.recv_fds(launcher, 1, MAX_DESCRIPTORS)[1]
    with launcher.makefile("rb") as request:
        words, environ, folder, numbers = marshal.load(request)
    unbuffered = words[:1] == ("-u",)
    words = list(words[1:] if unbuffered else words)
    if needs_cold_start(words, environ, folder):
        launcher.sendall(b"cold\n")
        return
    launcher.sendall(b"warm\n")

    if (pid := os.fork()) == 0:
        launcher.close()
        os.setsid()
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environ)
        sys.path[:] = ["", *map(os.path.abspath, python_path(environ)), *LIBRARY_PATH]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        take_descriptors(received, numbers)
        open_streams(unbuffered or "PYTHONUNBUFFERED" in environ)
        run_and_exit(words)
    for descriptor in received:
        os.close(descriptor)
    threading.Thread(target=relay_signals, args=(launcher, pid), daemon=True).start()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        launcher.sendall(b"%d\n" % exit_code)


@functools.cache
def preload():
    for name in PRELOADED:
        importlib.import_module(name)
    for name in PLUGINS:
        sys.modules[name].__doc__ = "PYTEST_DONT_REWRITE"  # pytest warns of a plugin that is already imported.
    gc.freeze()  # Otherwise each fork's collector would walk, and so copy, all imported objects.


def reap_children():
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(listener_descriptor, launcher_path):
    listener = socket.socket(fileno=int(listener_descriptor))
    sys.executable = launcher_path
    del sys.path[0]
    os.environ["OMP_WAIT_POLICY"] = "passive"  # The product sets this for its workers.
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        preload()  # Tests that start no process never pay for this.
        reap_children()
        with listener.accept()[0] as launcher:
            if os.fork() == 0:
                try:
                    listener.close()
                    serve(launcher)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
    reap_children()
    os._exit(0)


main(*sys.argv[1:])
