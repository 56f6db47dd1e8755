package org.pumice;

import java.util.Arrays;

/** The type of a tensor's elements, and its shape. */
record TensorType(DataType dataType, long[] shape) {
  TensorType {
    shape = shape.clone();
    if (Arrays.stream(shape).anyMatch(size -> size < 0)) {
      throw new InputException("the shape " + Arrays.toString(shape) + " has a negative size");
    }
  }

  /** For the glue. */
  private TensorType(int dataType, long[] shape) {
    this(DataType.values()[dataType], shape);
  }

  /** It is a double so that it cannot overflow, and is exact for all that fits in memory. */
  double byteSize() {
    double bytes = dataType.byteSize();
    for (long size : shape) {
      bytes = size == 0 ? 0 : bytes * size;
    }
    return bytes;
  }

  /** Such as "f32[2,3]". */
  @Override
  public String toString() {
    return dataType + Arrays.toString(shape).replace(" ", "");
  }
}
