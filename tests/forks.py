"""Processes for tests, forked from one that has imported torch, so that each starts at once."""

import gc
import multiprocessing
import os
import sys
from functools import cache


@cache
def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["qresearch.studies.sweep"])
    return context


def _as_python(arguments, folder, stdin, stdout):
    gc.freeze()
    os.chdir(folder)
    sys.stdin, sys.stdout = open(stdin.fileno()), open(stdout.fileno(), "w")  # noqa: SIM115
    code, sys.argv = arguments[0], ["-c", *arguments[1:]]
    exec(code, {})


class ForkedPython:
    """Stands in for `subprocess.Popen([sys.executable, "-c", ...])` with text pipes."""

    def __init__(self, command, **_):
        (its_in, our_out), (our_in, its_out) = processes().Pipe(duplex=False), processes().Pipe(duplex=False)
        self.process = processes().Process(target=_as_python, args=(command[2:], os.getcwd(), its_in, its_out))
        self.process.start()
        self.stdin, self.stdout = open(os.dup(our_out.fileno()), "w"), open(os.dup(our_in.fileno()))  # noqa: SIM115

    def wait(self):
        self.process.join()
        return self.process.exitcode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.stdout.close()
        self.wait()
