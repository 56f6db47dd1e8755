package org.pumice;

/** A load or a run was stopped by its {@link CancellationToken}, or by {@link Thread#interrupt}. */
public final class CancelledException extends PumiceException {
  private static final long serialVersionUID = 1;

  CancelledException(String message) {
    super(message);
  }
}
