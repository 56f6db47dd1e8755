"""What `./dev gpus` runs under one simulated GPU: loads models, and prints a line of JSON about each one's kernels."""

from __future__ import annotations

import fnmatch
import json
import logging
import logging.handlers
import os
import re
import sys
from typing import Any

_STATISTICS = re.compile(r"kernel (\".*\") has (\d+) spills, and the process worked (\S+) s while it was built: (.*)")
_GIVES_WAY = re.compile(r"kernel (\".*\") has (\d+) spills, and gives way")
# AMD's shim runs out of addresses after some hundreds.
_KERNELS_PER_PROCESS = 300


def _kernels_in(messages: list[str]) -> list[dict[str, Any]]:
    losers = {match.groups() for match in map(_GIVES_WAY.fullmatch, messages) if match}
    return [
        {
            "name": json.loads(match[1]),
            "spills": int(match[2]),
            "seconds": float(match[3]),
            "reported": json.loads(match[4]),
            "gave_way": (match[1], match[2]) in losers,
        }
        for match in map(_STATISTICS.fullmatch, messages)
        if match
    ]


def main(uri: str, candidates: str, done: str, *patterns: str) -> None:
    """Leaves out the first `done` of the cases that match. It may stop early, and each line says how many are left."""
    import pumice
    from tools.gpu_models import CASES

    logger = logging.getLogger("pumice")
    log = logging.handlers.BufferingHandler(sys.maxsize)
    logger.addHandler(log)
    logger.setLevel(logging.DEBUG)
    device = pumice.get_device(uri)

    named = {f"{case.name}/{case.precision}": case for case in CASES}
    names = [name for name in named if any(fnmatch.fnmatch(name, p if "/" in p else f"{p}/*") for p in patterns)]
    if not names:
        sys.exit(f"no case matches; there are {', '.join(named)}")
    built = 0
    for index, name in enumerate(names[int(done) :], int(done) + 1):
        log.flush()
        model = pumice.load(named[name].serialize(), device, tune=int(candidates), **named[name].options)
        kernels = _kernels_in([record.getMessage() for record in log.buffer])
        result = {"name": name, "allowed_spills": named[name].allowed_spills, "left": len(names) - index}
        result |= {"kernels": kernels, "on_cpu": model.stats()["cpu_fallbacks"], "device": device.info["name"]}
        print(json.dumps(result), flush=True)
        built += len(kernels)
        if built >= _KERNELS_PER_PROCESS:
            return


if __name__ == "__main__":
    # On one core Pumice builds one kernel at a time, so the process's time is that kernel's.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[os.getpid() % len(cores)]])
    main(*sys.argv[1:])
