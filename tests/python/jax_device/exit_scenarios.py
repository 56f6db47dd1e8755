"""The exit matrix's scenarios with JAX's arrays and functions in place of Pumice's own, and some that only JAX has."""

import logging
import os
import sys
import time

import jax
import numpy as np

import pumice.jax
import scenarios


class Session:
    def __init__(self):
        self.driver, self.device = jax, pumice.jax.enable_device(sys.argv[3])
        self.model = jax.jit(lambda x: x @ jax.numpy.eye(128))
        self.array = jax.device_put(scenarios.VALUES)
        self.compute()

    def compute(self):
        assert np.array_equal(self.model(self.array), scenarios.VALUES)

    def start(self):
        for _ in range(3):
            self.array = self.model(self.array)
        self.array.copy_to_host_async()
        return self


def thread_still_calling_back():
    session = Session()
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: jax.pure_callback(np.negative, y, y), x))
    scenarios.repeat_on_daemon_thread(lambda: function(session.array))


def exit_during_a_callback():
    entered = []
    function = jax.jit(lambda x: jax.debug.callback(lambda _: (entered.append(x), time.sleep(1000)), x))
    scenarios.threading.Thread(target=function, args=(Session().array,), daemon=True).start()
    while not entered:
        time.sleep(0.01)


def forked_child():
    """JAX's own threads are gone in the child, so it can do no more than let go of what it has inherited."""
    session = Session().start()
    if (child := os.fork()) == 0:
        del session
        print("child", end=" ", flush=True)
        os._exit(scenarios.STATUS + 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == scenarios.STATUS + 1
    session.compute()


if __name__ == "__main__":
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.ERROR)  # JAX calls every plugin but its own experimental
    scenarios.Session = Session
    (globals().get(sys.argv[1]) or getattr(scenarios, sys.argv[1]))()
    print("done")
    sys.exit(scenarios.STATUS)
