"""Ways for a program that trains to end: `exit_scenarios.py SCENARIO URI`. Each prints "done" and exits with 7."""

import atexit
import itertools
import sys
import threading
import warnings

import torch

import pumice.torch

kept = []


def train(width=80):
    """Leaves work in flight, a recorded graph that has not run, and an autograd graph."""
    layer = torch.nn.Linear(width, 2).to("pumice")
    layer(torch.ones(3, width, device="pumice")).sum().backward()
    pumice.torch.mark_step()
    layer.unfinished = layer(torch.ones(3, width, device="pumice"))
    layer.itself = [layer]
    return layer


def live_tensors():
    torch.kept = train()


def compute_from_atexit():
    kept.append(train())
    atexit.register(lambda: kept[0].unfinished.sum().item())


def repeat_on_daemon_thread(step):
    has_run = threading.Event()

    def repeat():
        for turn in itertools.count():
            step(turn)
            has_run.set()

    threading.Thread(target=repeat, daemon=True).start()
    has_run.wait()


def thread_still_training():
    repeat_on_daemon_thread(lambda _: train())


def thread_still_compiling():
    def compile_anew(turn):
        torch.pumice.empty_cache()
        train(80 + turn)

    repeat_on_daemon_thread(compile_anew)


def forked_loader():
    warnings.simplefilter("ignore")
    kept.append(train())
    for batch in torch.utils.data.DataLoader(torch.ones(4, 80), 2, num_workers=1, pin_memory=True):
        kept[0](batch.to("pumice")).sum().item()


if __name__ == "__main__":
    pumice.torch.enable_device(sys.argv[2])
    globals()[sys.argv[1]]()
    print("done")
    sys.exit(7)
