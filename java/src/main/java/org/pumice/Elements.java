package org.pumice;

import java.nio.ByteBuffer;
import org.pumice.DataType.Kind;

/** Reads and writes the elements in a buffer as numbers, whatever their type. */
record Elements(DataType type, ByteBuffer bytes) {
  Elements {
    if (type.kind == Kind.OPAQUE) {
      throw new UnsupportedException("Java does not convert " + type + "; use the tensor's bytes");
    }
  }

  /** Sets an element to the same one of {@code source}. */
  void copy(int index, Elements source) {
    if (type.kind == Kind.FLOAT) {
      setFloat(index, source.getFloat(index));
    } else if (!trySetInteger(index, source)) {
      throw new InputException(
          "element " + index + " is " + source.text(index) + ", which " + type + " cannot hold");
    }
  }

  String text(int index) {
    return switch (type.kind) {
      case BOOL -> Boolean.toString(getBits(index) != 0);
      case SIGNED -> Long.toString(getInteger(index));
      case UNSIGNED -> Long.toUnsignedString(getInteger(index));
      default ->
          type == DataType.F64
              ? Double.toString(getFloat(index))
              : Float.toString((float) getFloat(index));
    };
  }

  private boolean trySetInteger(int index, Elements source) {
    // Sign and bits together cover both i64 and u64.
    long value;
    boolean isNegative;
    if (source.type.kind == Kind.FLOAT) {
      double number = source.getFloat(index);
      if (!(number == Math.rint(number) && number >= -0x1p63 && number < 0x1p64)) {
        return false;
      }
      value = (long) (number < 0x1p63 ? number : number - 0x1p64);
      isNegative = number < 0;
    } else {
      value = source.getInteger(index);
      isNegative = value < 0 && source.type.kind == Kind.SIGNED;
    }
    setBits(index, value & -1L >>> Long.SIZE - type.bits);
    boolean readsAsNegative = value < 0 && type.kind == Kind.SIGNED;
    return getInteger(index) == value && readsAsNegative == isNegative;
  }

  private long getInteger(int index) {
    int unused = Long.SIZE - type.bits;
    return switch (type.kind) {
      case BOOL -> getBits(index) != 0 ? 1 : 0;
      case SIGNED -> getBits(index) << unused >> unused;
      default -> getBits(index) << unused >>> unused;
    };
  }

  private double getFloat(int index) {
    return switch (type) {
      case F16 -> ShortFloat.F16.decode((short) getBits(index));
      case BF16 -> ShortFloat.BF16.decode((short) getBits(index));
      case F32 -> Float.intBitsToFloat((int) getBits(index));
      case F64 -> Double.longBitsToDouble(getBits(index));
      case U64 ->
          getBits(index) >= 0 ? getBits(index) : 2.0 * (getBits(index) >>> 1 | getBits(index) & 1);
      default -> getInteger(index);
    };
  }

  private void setFloat(int index, double value) {
    long bits =
        switch (type) {
          case F16 -> ShortFloat.F16.encode(value);
          case BF16 -> ShortFloat.BF16.encode(value);
          case F32 -> Float.floatToRawIntBits((float) value);
          default -> Double.doubleToRawLongBits(value);
        };
    setBits(index, bits);
  }

  private long getBits(int index) {
    int offset = index * type.byteSize();
    return switch (type.byteSize()) {
      case Byte.BYTES -> bytes.get(offset);
      case Short.BYTES -> bytes.getShort(offset);
      case Integer.BYTES -> bytes.getInt(offset);
      default -> bytes.getLong(offset);
    };
  }

  private void setBits(int index, long bits) {
    int offset = index * type.byteSize();
    switch (type.byteSize()) {
      case Byte.BYTES -> bytes.put(offset, (byte) bits);
      case Short.BYTES -> bytes.putShort(offset, (short) bits);
      case Integer.BYTES -> bytes.putInt(offset, (int) bits);
      default -> bytes.putLong(offset, bits);
    }
  }
}
