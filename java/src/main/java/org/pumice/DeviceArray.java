package org.pumice;

/**
 * A tensor on a device. It never changes, though the work that fills it may still be under way.
 *
 * <p>Close it when it is no longer needed: the collector does not see how much memory it holds.
 */
public final class DeviceArray implements Value, AutoCloseable {
  final Handle handle;

  DeviceArray(long address) {
    handle = new Handle("array", address, Native::releaseArray);
  }

  @Override
  public DataType dataType() {
    return handle.get(Native::typeOfArray).dataType();
  }

  @Override
  public long[] shape() {
    return handle.get(Native::typeOfArray).shape();
  }

  /** Waits for the work that fills the array, and throws what that work ran into. */
  public void await() {
    handle.use(Native::waitForArray);
  }

  /**
   * Waits, and copies the elements to the host.
   *
   * @return a new tensor
   * @throws UnsupportedException if it would have 2 GiB or more, which no buffer holds
   */
  public Tensor toTensor() {
    return handle.get(
        array -> {
          Tensor tensor = Tensor.allocate(Native.typeOfArray(array));
          Native.readArray(array, tensor.dataType().ordinal(), tensor.buffer());
          return tensor;
        });
  }

  @Override
  public void close() {
    handle.close();
  }
}
