package org.pumice;

/** The floats of 16 bits, which Java 17 lacks. They differ only in the width of the fraction. */
enum ShortFloat {
  F16(10),
  BF16(7);

  private static final int SIGN = 0x8000;

  private final int fractionBits;
  private final int infinity;

  /** That of the smallest normal number, which the subnormal ones share. */
  private final int minExponent;

  ShortFloat(int fractionBits) {
    this.fractionBits = fractionBits;
    infinity = SIGN - (1 << fractionBits);
    minExponent = 1 - (infinity >> fractionBits) / 2;
  }

  double decode(short bits) {
    int magnitude = bits & ~SIGN & 0xffff;
    double value;
    if (magnitude >= infinity) {
      value = magnitude == infinity ? Double.POSITIVE_INFINITY : Double.NaN;
    } else {
      int binade = Math.max((magnitude >> fractionBits) - 1, 0);
      int significand = magnitude - (binade << fractionBits);
      value = Math.scalb((double) significand, minExponent + binade - fractionBits);
    }
    return bits < 0 ? -value : value;
  }

  /** Rounds to the nearest, and a tie to the even one. */
  short encode(double value) {
    if (Double.isNaN(value)) {
      return (short) (infinity | 1 << fractionBits - 1);
    }
    double size = Math.min(Math.abs(value), Double.MAX_VALUE);
    int exponent = Math.max(Math.getExponent(size), minExponent);
    int significand = (int) Math.rint(Math.scalb(size, fractionBits - exponent));
    // The significand's leading bit, and any carry from rounding, add to the exponent's field.
    int magnitude = Math.min((exponent - minExponent << fractionBits) + significand, infinity);
    return (short) (Math.copySign(1, value) < 0 ? SIGN | magnitude : magnitude);
  }
}
