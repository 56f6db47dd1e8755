package org.pumice;

import java.lang.ref.Cleaner;
import java.lang.ref.Reference;
import java.util.ArrayList;
import java.util.List;
import java.util.function.LongConsumer;
import java.util.function.LongFunction;

/**
 * Owns a handle of the C interface. It is released once it has been closed or collected, and no
 * call is using it.
 */
final class Handle {
  private static final Cleaner CLEANER = Cleaner.create();

  private final Resource resource;
  private final Cleaner.Cleanable cleanable;

  /** The {@code kind} of the handle, such as "model", is for messages. */
  Handle(String kind, long address, LongConsumer release) {
    resource = new Resource(kind, address, release);
    cleanable = CLEANER.register(this, resource::close);
  }

  <T> T get(LongFunction<T> call) {
    try (Lease lease = new Lease()) {
      return call.apply(lease.addressOf(this));
    }
  }

  void use(LongConsumer call) {
    try (Lease lease = new Lease()) {
      call.accept(lease.addressOf(this));
    }
  }

  void close() {
    resource.close();
    cleanable.clean();
  }

  /** Keeps some handles from being released, until it is closed. */
  static final class Lease implements AutoCloseable {
    private final List<Resource> held = new ArrayList<>();

    long addressOf(Handle handle) {
      handle.resource.acquire();
      // Were the handle collected before this point, it would seem to have been closed.
      Reference.reachabilityFence(handle);
      held.add(handle.resource);
      return handle.resource.address;
    }

    @Override
    public void close() {
      held.forEach(Resource::drop);
    }
  }

  /**
   * All that the cleaner needs. It must not refer to the Handle, or that would never be collected.
   */
  private static final class Resource {
    private final String kind;
    private final long address;
    private final LongConsumer release;
    private boolean isOpen = true;

    /** One for each lease, and one for being open. */
    private int references = 1;

    Resource(String kind, long address, LongConsumer release) {
      this.kind = kind;
      this.address = address;
      this.release = release;
    }

    synchronized void acquire() {
      if (!isOpen) {
        throw new IllegalStateException("the " + kind + " is closed");
      }
      references++;
    }

    void drop() {
      synchronized (this) {
        if (--references > 0) {
          return;
        }
      }
      release.accept(address);
    }

    void close() {
      synchronized (this) {
        if (!isOpen) {
          return;
        }
        isOpen = false;
      }
      drop();
    }
  }
}
