package org.pumice;

/** The model is valid, but needs something that Pumice or the device does not have. */
public final class UnsupportedException extends PumiceException {
  private static final long serialVersionUID = 1;

  UnsupportedException(String message) {
    super(message);
  }
}
