package org.pumice;

/** Facts about the library itself. */
public final class Pumice {
  private Pumice() {}

  /** {@return the version of the native library, such as "0.1.0"} */
  public static String version() {
    return NativeText.decode(Native.version());
  }
}
