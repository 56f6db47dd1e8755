package org.pumice;

/** An argument is wrong: its name, type, shape or value. */
public final class InputException extends PumiceException {
  private static final long serialVersionUID = 1;

  InputException(String message) {
    super(message);
  }
}
