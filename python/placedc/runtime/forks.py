"""Tells a forked child from its parent without a system call, which a small model's every call would pay for."""

import os

generation = 0  # how many forks lie between this process and the one that imported the package


def _count() -> None:
    global generation
    generation += 1


os.register_at_fork(after_in_child=_count)
