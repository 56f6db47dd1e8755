package org.pumice;

/** The model cannot be read, or is not valid. */
public final class ModelException extends PumiceException {
  private static final long serialVersionUID = 1;

  ModelException(String message) {
    super(message);
  }

  ModelException(String message, Throwable cause) {
    super(message, cause);
  }
}
