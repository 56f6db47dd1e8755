package org.pumice;

import java.nio.channels.AsynchronousCloseException;
import java.nio.channels.spi.AbstractInterruptibleChannel;
import java.util.List;
import java.util.function.LongFunction;

/**
 * A native call that tokens can stop, and that an interrupt of its thread stops too.
 *
 * <p>It is a channel because that is the JDK's one way to hear of an interrupt while in native
 * code: the interrupting thread closes the channel.
 */
final class CancellableCall extends AbstractInterruptibleChannel {
  /** The {@code pumice_token}, or 0 once the call is over. */
  private long token = Native.createToken();

  private CancellableCall() {}

  /** Runs {@code work}, which is given the address of a {@code pumice_token}. */
  static <T> T run(List<CancellationToken> tokens, LongFunction<T> work) {
    CancellableCall call = new CancellableCall();
    try {
      tokens.forEach(token -> token.add(call));
      call.begin();
      return work.apply(call.token);
    } finally {
      tokens.forEach(token -> token.remove(call));
      call.finish();
    }
  }

  synchronized void cancel() {
    if (token != 0) {
      Native.cancelToken(token);
    }
  }

  @Override
  protected void implCloseChannel() {
    cancel();
  }

  private void finish() {
    try {
      end(true);
    } catch (AsynchronousCloseException interrupt) {
      // The work has thrown for it. If it came too late for that, the result stands.
    }
    synchronized (this) {
      Native.releaseToken(token);
      token = 0;
    }
  }
}
