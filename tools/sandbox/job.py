"""What the keeper is told: a ``Profile``, with the command and its streams."""


class Job:
    """Not a dataclass, whose import would double the time that the keeper takes to start."""

    command: list[str]
    folder: str
    streams: list[int]
    """The descriptors of its input, output and errors."""
    landlock: int
    """The version to use, or 0 for none."""
    read: list[str]
    write: list[str]
    variables: dict[str, str]
    seconds: float
    clock_seconds: float
    memory_mb: int
    processes: int
    threads: int
    output_bytes: int
    disk_mb: int
    files: int
    run_written: bool
    niceness: int
    connect: tuple[str, int] | None
    network: bool
    fallback: bool

    def __init__(self, fields: dict[str, object]) -> None:
        vars(self).update(fields)

    @property
    def alone(self) -> bool:
        """One thread needs no tracing, and the kernel's limit on its memory is exact."""
        return self.threads == 1

    def may_write(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{folder}/") for folder in self.write)
