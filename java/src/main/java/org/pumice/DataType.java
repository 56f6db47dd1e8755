package org.pumice;

import java.util.Locale;

/** The type of a tensor's elements. One of under 8 bits is the low bits of a byte of its own. */
public enum DataType {
  // The ordinals are the numbers of the C interface.

  /** One byte, 0 or 1. */
  BOOL(Kind.BOOL, 8),
  /** A signed integer of 8 bits. */
  I8(Kind.SIGNED, 8),
  /** A signed integer of 16 bits. */
  I16(Kind.SIGNED, 16),
  /** A signed integer of 32 bits. */
  I32(Kind.SIGNED, 32),
  /** A signed integer of 64 bits. */
  I64(Kind.SIGNED, 64),
  /** An unsigned integer of 8 bits. */
  U8(Kind.UNSIGNED, 8),
  /** An unsigned integer of 16 bits. */
  U16(Kind.UNSIGNED, 16),
  /** An unsigned integer of 32 bits. */
  U32(Kind.UNSIGNED, 32),
  /** An unsigned integer of 64 bits. */
  U64(Kind.UNSIGNED, 64),
  /** IEEE half precision. */
  F16(Kind.FLOAT, 16),
  /** The upper half of a {@code float}. */
  BF16(Kind.FLOAT, 16),
  /** A {@code float}. */
  F32(Kind.FLOAT, 32),
  /** A {@code double}. */
  F64(Kind.FLOAT, 64),
  /** A signed integer of 2 bits. */
  I2(Kind.SIGNED, 2),
  /** A signed integer of 4 bits. */
  I4(Kind.SIGNED, 4),
  /** An unsigned integer of 2 bits. */
  U2(Kind.UNSIGNED, 2),
  /** An unsigned integer of 4 bits. */
  U4(Kind.UNSIGNED, 4),
  /** A float with 2 bits of exponent and 1 of fraction. */
  F4E2M1(Kind.OPAQUE, 4),
  /** A float with 4 bits of exponent, 3 of fraction and no infinity. */
  F8E4M3FN(Kind.OPAQUE, 8),
  /** As {@link #F8E4M3FN}, with no negative zero. */
  F8E4M3FNUZ(Kind.OPAQUE, 8),
  /** A float with 5 bits of exponent and 2 of fraction. */
  F8E5M2(Kind.OPAQUE, 8),
  /** As {@link #F8E5M2}, with no infinity and no negative zero. */
  F8E5M2FNUZ(Kind.OPAQUE, 8),
  /** A power of two. */
  F8E8M0(Kind.OPAQUE, 8);

  /** How an element's bits are read. Java only passes on those of the smallest floats. */
  enum Kind {
    BOOL,
    SIGNED,
    UNSIGNED,
    FLOAT,
    OPAQUE
  }

  final Kind kind;
  final int bits;

  DataType(Kind kind, int bits) {
    this.kind = kind;
    this.bits = bits;
  }

  /** {@return the bytes that an element takes} */
  public int byteSize() {
    return Math.max(bits / Byte.SIZE, 1);
  }

  /** {@return the name that Pumice's messages use, such as "f32"} */
  @Override
  public String toString() {
    return name().toLowerCase(Locale.ROOT);
  }
}
