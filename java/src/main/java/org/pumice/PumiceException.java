package org.pumice;

/**
 * The base of every error. It is thrown as itself only for a file that cannot be written, or a
 * fault in Pumice.
 */
public class PumiceException extends RuntimeException {
  private static final long serialVersionUID = 1;

  PumiceException(String message) {
    super(message);
  }

  PumiceException(String message, Throwable cause) {
    super(message + ": " + cause, cause);
  }
}
