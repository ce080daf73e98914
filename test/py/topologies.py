"""A described machine: the files in which Linux tells its NUMA nodes, and what a process may use of them."""

import os
import threading


def describe(folder, nodes, memory="0-63", policy="default"):
    """Gives the two folders that `runtime.affinity` reads."""
    for number, cores in enumerate(nodes):
        (folder / f"node{number}").mkdir(exist_ok=True)
        (folder / f"node{number}" / "cpulist").write_text(f"{cores}\n")
    (folder / "status").write_text(f"Name:\tpython\nMems_allowed_list:\t{memory}\n")
    (folder / "numa_maps").write_text(f"00400000 {policy} file=/usr/bin/python\n")
    return folder, folder


def cores_by_thread():
    return {int(task): os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")}


def cores_while_calling(call):
    """What this thread is bound to at some time during these calls, as another thread sees it."""
    caller, own, seen = threading.get_native_id(), os.sched_getaffinity(0), []

    def watch():
        while not seen:
            if (cores := os.sched_getaffinity(caller)) != own:
                seen.append(cores)

    (watcher := threading.Thread(target=watch)).start()
    for _ in range(20_000):
        if not seen:
            call()
    seen.append(None)
    watcher.join()
    assert os.sched_getaffinity(0) == own
    return seen[0]
