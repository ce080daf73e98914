"""Moves a piece of more than 2 GiB from rank 0 to rank 1: `large.py PLAN SIZE`."""

import sys

import numpy as np
from mpi4py import MPI

import placedc as pc

size = int(sys.argv[2])
marks = np.arange(0, size, 1_000_003)
x = np.zeros(size, np.int64)  # pages that are only read cost nothing
x[marks], x[-1] = marks, -1
with pc.load(sys.argv[1], comm=MPI.COMM_WORLD) as run:
    marked, last, total = run(x)
assert (marked == marks).all() and last == -1 and total == marks.sum() - 1
