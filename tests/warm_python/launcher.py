"""Acts as `python`: hands its command line to the server, passes signals on, and ends as the program ends."""

import marshal
import os
import signal
import socket
import sys

RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def open_descriptors():
    # The listing has a descriptor of its own, which is closed by now.
    return [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]


def main(address, *words):
    descriptors = open_descriptors()
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    replies = server.makefile("rb")
    socket.send_fds(server, [b"."], descriptors)
    server.sendall(marshal.dumps((words, dict(os.environ), os.getcwd(), descriptors)))
    if replies.readline() == b"cold\n":
        os.execv(sys.executable, [sys.executable, *words])

    for descriptor in descriptors:
        os.close(descriptor)  # Otherwise the other end of a pipe would not see the program close it.
    for number in RELAYED:
        signal.signal(number, lambda number, frame: server.send(bytes([number])))
    exit_code = int(replies.readline())
    if exit_code < 0:
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


main(*sys.argv[1:])
