"""Ways for a Python program to end: `scenarios.py SCENARIO MODEL URI`. Each prints "done" and exits with status 7."""

import atexit
import itertools
import os
import sys
import threading

import numpy as np

import pumice

STATUS = 7
VALUES = np.full((32, 128), 2, np.float32)
kept = []


class Session:
    """One of each of Pumice's objects. The device is not the shared one, so it closes when its last owner goes."""

    def __init__(self, uri=None):
        uri = uri or sys.argv[3]
        self.driver = pumice.get_driver(uri.split(":")[0])
        self.device = self.driver.create_device_by_uri(uri)
        self.model = pumice.load(sys.argv[2], self.device)
        self.array = pumice.asarray(VALUES, self.device)
        self.compute()

    def compute(self):
        assert np.array_equal(self.model.run(self.array)["y"], VALUES)

    def start(self):
        """Leaves work in flight."""
        for _ in range(3):
            self.array = self.model(self.array)
        return self


def release_orders():
    for order in itertools.permutations(["array", "model", "device", "driver"]):
        session = Session().start()
        for name in order:
            delattr(session, name)


def globals_and_cycles():
    kept.append(Session().start())
    session = Session().start()
    session.itself = session
    session.model.owner = session


def thread_locals():
    local = threading.local()
    kept.append(local)
    thread = threading.Thread(target=lambda: setattr(local, "session", Session().start()))
    thread.start()
    thread.join()
    local.session = Session().start()


def compute_and_release_from_atexit():
    atexit.register(kept.clear)
    kept.append(Session().start())
    atexit.register(kept[0].compute)


def repeat_on_daemon_thread(step):
    """Returns once `step` has been run, and leaves a thread running it over and over."""
    has_run = threading.Event()

    def repeat():
        while True:
            step()
            has_run.set()

    threading.Thread(target=repeat, daemon=True).start()
    has_run.wait()


def thread_still_running():
    repeat_on_daemon_thread(Session().compute)


def thread_still_loading():
    repeat_on_daemon_thread(Session)


def uncaught_exception():
    session = Session().start()
    print("done")
    raise RuntimeError("nobody catches this", session)


def check_as_child(inherited):
    Session("cpu").compute()
    if inherited.device.info["type"] == "cpu":
        inherited.compute()
        return
    assert pumice.get_first_device().info["type"] == "cpu"
    for use in (inherited.compute, inherited.array.numpy, inherited.device.memory_stats, Session):
        try:
            use()
        except pumice.DeviceError as error:
            assert "forked" in str(error), error
        else:
            raise AssertionError(f"{use} worked in the child")


def forked_child():
    session = Session().start()
    child = os.fork()
    if child == 0:
        check_as_child(session)
        print("child", end=" ")
        sys.exit(STATUS + 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == STATUS + 1
    session.compute()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
    sys.exit(STATUS)
