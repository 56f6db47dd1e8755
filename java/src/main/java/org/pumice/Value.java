package org.pumice;

/** What a model takes: a {@link Tensor} on the host, or a {@link DeviceArray}. */
public sealed interface Value permits Tensor, DeviceArray {
  /** {@return the type of the elements} */
  DataType dataType();

  /** {@return the size of each axis, in a new array} */
  long[] shape();
}
