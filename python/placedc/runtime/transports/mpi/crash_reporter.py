"""Names a rank whose process is killed or crashes.

The process itself cannot, and the launcher ends its peers before they can. So a shell waits on a pipe from it, and
speaks if the pipe closes in silence. When the launcher ends a rank, it ends the rank's whole group, shell and all.
"""

import os
import subprocess

from mpi4py import MPI


class CrashReporter:
    def __init__(self, rank: int) -> None:
        who = f"rank {rank} (process {os.getpid()} on {MPI.Get_processor_name()})"
        message = f"placedc: error: {who} died: it was killed, ran out of memory or crashed"
        # It keeps the process's line to the launcher open, so that MPICH's does not end the job before it has spoken.
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r line || echo "$0" >&2', message],
            stdin=subprocess.PIPE,
            bufsize=0,
            close_fds=False,
        )

    def dismiss(self) -> None:
        if self._shell.returncode is None:
            self._shell.communicate(b"\n")
