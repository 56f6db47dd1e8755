package org.pumice;

import java.util.HashSet;
import java.util.Set;

/**
 * Stops loads and runs from another thread. Once it is cancelled, every call that was given it
 * throws {@link CancelledException}, now and later.
 *
 * <p>{@link Thread#interrupt} stops a thread's load or run in the same way, with no token, and
 * leaves the thread's interrupt status set.
 */
public final class CancellationToken {
  private final Set<CancellableCall> calls = new HashSet<>();
  private boolean isCancelled;

  /** Makes a token that is not cancelled. */
  public CancellationToken() {}

  /** Asks the calls to stop, and does not wait for them. */
  public synchronized void cancel() {
    isCancelled = true;
    calls.forEach(CancellableCall::cancel);
  }

  /** {@return whether {@link #cancel} has been called} */
  public synchronized boolean isCancelled() {
    return isCancelled;
  }

  synchronized void add(CancellableCall call) {
    calls.add(call);
    if (isCancelled) {
      call.cancel();
    }
  }

  synchronized void remove(CancellableCall call) {
    calls.remove(call);
  }
}
