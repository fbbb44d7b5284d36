"""What a program prints. It holds only pipes, so it cannot take anything back or print past its limit."""

import os

from qedflow.tools.sandbox.job import Job


class Output:
    def __init__(self, job: Job) -> None:
        pipes = {file: os.pipe() for file in set(job.streams[1:])}
        self.inlets = [pipes[file][1] for file in job.streams[1:]]
        """The program's standard output and standard error."""
        self.outlets = {outlet: file for file, (outlet, _) in pipes.items()}
        """The other end of each pipe, and the caller's file for it."""
        self.too_much = False
        self._room = job.output_bytes
        for outlet in self.outlets:
            os.set_blocking(outlet, False)

    def copy(self, outlet: int) -> bool:
        """Whether anything was waiting."""
        try:
            data = os.read(outlet, 2**16)
        except BlockingIOError:
            return False
        self.too_much = self.too_much or len(data) > self._room
        kept = data[: self._room]
        self._room -= len(kept)
        while kept:
            kept = kept[os.write(self.outlets[outlet], kept) :]
        return bool(data)
