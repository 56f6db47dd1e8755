"""Ends processes in every way that a program can, from C++ and from Python, and reports each bad exit or hang.

It needs only NumPy and the built files: `./dev build exit_matrix`, then `python tests/exit/matrix.py vulkan://0`.
"""

import argparse
import collections
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
PROGRAMS = BUILD / "tests"
PLUGIN = PROGRAMS / "libexit_plugin.so"
CRASH_STACK = PROGRAMS / "libcrash_stack.so"
MODEL = PROGRAMS / "models/echo.onnx"
STATUS = 7

IN_BOTH = (
    "release_orders",
    "statics_and_globals",
    "thread_locals",
    "reference_cycles",
    "work_in_flight",
    "release_from_atexit",
    "compute_from_atexit",
    "thread_still_running",
    "thread_still_loading",
    "uncaught_exception",
    "forked_child",
    "fork_beside_a_busy_thread",
)
PYTHON = [sys.executable, "-W", "ignore::DeprecationWarning", HERE / "scenarios.py"]  # it warns of fork
COMMANDS = {
    **{f"cpp-{name}": [PROGRAMS / "exit_scenarios", name] for name in (*IN_BOTH, "exit_from_another_thread")},
    "cpp-dlclose": [PROGRAMS / "exit_plugin_host", PLUGIN],
    **{f"python-{name}": [*PYTHON, name] for name in (*IN_BOTH, "dlclose")},
}


def fault_of(scenario, uri, *, order=None, limit=120):
    """Runs a scenario, and says what went wrong if anything did. `order` picks one of the 24 orders of release."""
    # As users run: the validation layer would stand between the exit handlers and the driver's.
    left_out = ("PUMICE_VULKAN_VALIDATE", "PUMICE_DUMP_SHADERS", "PUMICE_DEFAULT_DEVICE")
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    environment |= {"PYTHONPATH": os.pathsep.join([str(BUILD / "python"), *sys.path[1:]]), "EXIT_PLUGIN": str(PLUGIN)}
    environment["OPENBLAS_NUM_THREADS"] = "1"  # or NumPy spins on every core as it starts
    environment["LD_PRELOAD"] = " ".join([os.path.relpath(CRASH_STACK), *os.environ.get("LD_PRELOAD", "").split()])
    if order is not None:
        environment["EXIT_ORDER"] = str(order % 24)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
    with subprocess.Popen([*COMMANDS[scenario], MODEL, uri], env=environment, start_new_session=True, **pipes) as child:
        try:
            output, errors = child.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            for number in (signal.SIGABRT, signal.SIGKILL):  # the first makes it, and any child of its, print a stack
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, number)
                time.sleep(0.5)
            return "{} hung for {:g} s, after printing {!r}\n{}".format(scenario, limit, *child.communicate())
    if scenario == "python-uncaught_exception":
        is_clean = child.returncode == 1 and errors.endswith("RuntimeError: nobody catches this\n")
    else:
        is_clean = child.returncode == STATUS and errors == ""
    if is_clean and output == ("child done\n" if "fork" in scenario else "done\n"):
        return None
    ending = signal.Signals(-child.returncode).name if child.returncode < 0 else f"status {child.returncode}"
    return f"{scenario} ended with {ending}, after printing {output!r}\n{errors}"


def soak(uri, processes, *, jobs=4, limit=120, stop=None, scenarios=tuple(COMMANDS)):
    """Yields the scenario and the fault, or None, of each process as the scenarios take turns, until `stop` is set."""

    def run(number):
        turn, index = divmod(number, len(scenarios))
        if stop and stop.is_set():
            return None
        return scenarios[index], fault_of(scenarios[index], uri, order=turn, limit=limit)

    pool = ThreadPoolExecutor(jobs)
    try:
        yield from filter(None, pool.map(run, range(processes)))
    finally:
        pool.shutdown(cancel_futures=True)


def report(uri, options, stop):
    """Soaks one device, and says whether all its processes ran and ended cleanly."""
    start, count, faults = time.monotonic(), 0, collections.Counter()
    settings = {"jobs": options.jobs, "limit": options.hang, "stop": stop, "scenarios": options.only}
    for scenario, fault in soak(uri, options.processes, **settings):
        count += 1
        if fault:
            faults["hang" if fault.startswith(f"{scenario} hung") else "bad exit", scenario] += 1
            if sum(number for (_, name), number in faults.items() if name == scenario) == 1:
                print(f"{uri}: {fault}", flush=True)
    totals = collections.Counter(kind for kind, _ in faults.elements())
    summary = f"{count} of {options.processes} processes, {totals['bad exit']} bad exits, {totals['hang']} hangs"
    lines = [f"{uri}: {summary}, {time.monotonic() - start:.0f} s"]
    lines += [f"  {number} x {kind}: {scenario}" for (kind, scenario), number in faults.most_common()]
    print("\n".join(lines), flush=True)
    return count == options.processes and not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("uris", nargs="+", metavar="URI", help="the devices, which are soaked side by side")
    parser.add_argument("--processes", type=int, default=1000, help="how many to run on each (1000)")
    parser.add_argument("--jobs", type=int, default=4, help="how many at a time on each (4)")
    parser.add_argument("--seconds", type=int, default=0, help="start none after this long")
    parser.add_argument("--hang", type=float, default=60, help="the seconds after which one has hung (60)")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=tuple(COMMANDS), metavar="SCENARIO")
    options = parser.parse_args()
    stop = threading.Event()
    for number in (signal.SIGALRM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    signal.alarm(options.seconds)
    with ThreadPoolExecutor(len(options.uris)) as pool:
        are_clean = list(pool.map(lambda uri: report(uri, options, stop), options.uris))
    sys.exit(0 if all(are_clean) else 1)


if __name__ == "__main__":
    main()
