"""Ways for a Python program to end: `scenarios.py SCENARIO MODEL URI`. Each prints "done" and exits with status 7."""

import _ctypes
import atexit
import ctypes
import gc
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
    orders = list(itertools.permutations(["array", "model", "device", "driver"]))
    for order in [orders[int(os.environ["EXIT_ORDER"])]] if "EXIT_ORDER" in os.environ else orders:
        session = Session().start()
        for name in order:
            delattr(session, name)


def statics_and_globals():
    kept.append(Session().start())
    np.session = Session.static = Session().start()  # in a module that outlives Pumice's


def reference_cycles():
    gc.disable()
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


def work_in_flight():
    session = Session()
    print("done")
    session.start()
    sys.exit(STATUS)


def release_from_atexit():
    atexit.register(kept.clear)
    kept.append(Session().start())


def compute_from_atexit():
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
    error = RuntimeError("nobody catches this")
    error.session = session
    raise error


def dlclose():
    """A plug-in that shares the library with the package is unloaded."""
    session = Session().start()
    plugin = ctypes.CDLL(os.environ["EXIT_PLUGIN"])
    plugin.use_pumice(*map(os.fsencode, sys.argv[2:]))
    _ctypes.dlclose(plugin._handle)
    session.compute()


def fork_and_wait(more):
    """The child loads and runs a model on the CPU, and then does `more`."""
    child = os.fork()
    if child == 0:
        Session("cpu").compute()
        more()
        print("child", end=" ")
        sys.exit(STATUS + 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == STATUS + 1


def use_inherited(inherited):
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
    fork_and_wait(lambda: use_inherited(session))
    session.compute()


def fork_beside_a_busy_thread():
    repeat_on_daemon_thread(lambda: pumice.load(sys.argv[2], sys.argv[3]))
    fork_and_wait(lambda: None)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
    sys.exit(STATUS)
