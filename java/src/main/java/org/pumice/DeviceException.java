package org.pumice;

/** The device is missing, out of memory or lost. */
public final class DeviceException extends PumiceException {
  private static final long serialVersionUID = 1;

  /** What is wrong with a device. */
  public enum Reason {
    /** There is no such device, or its driver does not load. */
    MISSING,
    /** The device or the host is out of memory. */
    OUT_OF_MEMORY,
    /** The device has stopped working, and must be opened again. */
    LOST
  }

  /** What is wrong. */
  private final Reason reason;

  DeviceException(Reason reason, String message) {
    super(message);
    this.reason = reason;
  }

  /** {@return what is wrong with the device} */
  public Reason reason() {
    return reason;
  }
}
