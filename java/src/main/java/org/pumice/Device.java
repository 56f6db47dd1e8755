package org.pumice;

import java.util.List;

/** A GPU or the CPU. Models and arrays on it go on working after it is closed. */
public final class Device implements AutoCloseable {
  final Handle handle;

  Device(long address) {
    handle = new Handle("device", address, Native::releaseDevice);
  }

  /** {@return the devices of every driver that loads} */
  public static List<DeviceInfo> list() {
    return List.of(Native.listDevices());
  }

  /** {@return the default device, which is the best GPU or else the CPU} */
  public static Device open() {
    return new Device(Native.openDevice(null));
  }

  /**
   * Opens a device.
   *
   * @param uri such as {@code vulkan://0}, {@code opencl://0} or {@code cpu}
   * @return the device
   * @throws DeviceException if there is none such
   */
  public static Device open(String uri) {
    return new Device(Native.openDevice(NativeText.encode(uri)));
  }

  /** {@return what the device is} */
  public DeviceInfo info() {
    return handle.get(Native::describeDevice);
  }

  /** {@return how much of its memory is in use now} */
  public MemoryStats memoryStats() {
    return handle.get(Native::memoryStats);
  }

  /** Returns unused memory to the system. */
  public void trim() {
    handle.use(Native::trim);
  }

  /**
   * Copies a tensor to the device.
   *
   * @param tensor the elements, which may be changed once this returns
   * @return the copy
   */
  public DeviceArray upload(Tensor tensor) {
    return handle.get(device -> new DeviceArray(Native.createArray(device, tensor.asInput(null))));
  }

  @Override
  public void close() {
    handle.close();
  }
}
