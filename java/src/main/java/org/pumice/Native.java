package org.pumice;

import java.lang.System.Logger;
import java.lang.System.Logger.Level;
import java.nio.ByteBuffer;
import org.pumice.DeviceException.Reason;

/**
 * The C interface, as {@code src/java} presents it. A handle is its address, and text is
 * {@linkplain NativeText bytes}.
 */
final class Native {
  private static final Logger LOGGER = System.getLogger("org.pumice");
  private static final int LOG_DEBUG = 0;
  private static final int LOG_WARNING = 1;

  static {
    NativeLibraries.load();
    collectMessages(LOGGER.isLoggable(Level.DEBUG) ? LOG_DEBUG : LOG_WARNING);
  }

  private Native() {}

  /** A {@code pumice_input}: either the array at an address, or the elements in a direct buffer. */
  record Input(byte[] name, int dataType, long[] shape, ByteBuffer data, long array) {}

  /** The glue calls this to throw the exception for a {@code pumice_status}. */
  private static void fail(int status, byte[] text) {
    String message = NativeText.decode(text);
    throw switch (status) {
      case 2 -> new ModelException(message);
      case 3 -> new InputException(message);
      case 4 -> new UnsupportedException(message);
      case 5 -> new DeviceException(Reason.MISSING, message);
      case 6 -> new DeviceException(Reason.OUT_OF_MEMORY, message);
      case 7 -> new DeviceException(Reason.LOST, message);
      case 8 -> new CancelledException(message);
      default -> new PumiceException(message);
    };
  }

  /** The glue calls this with each of the library's messages, when a native method ends. */
  private static void log(boolean isWarning, byte[] text) {
    LOGGER.log(isWarning ? Level.WARNING : Level.DEBUG, NativeText.decode(text));
  }

  private static native void collectMessages(int lowestLevel);

  static native byte[] version();

  static native long createToken();

  static native void cancelToken(long token);

  static native void releaseToken(long token);

  static native DeviceInfo[] listDevices();

  static native long openDevice(byte[] uri);

  static native DeviceInfo describeDevice(long device);

  static native MemoryStats memoryStats(long device);

  static native void trim(long device);

  static native void releaseDevice(long device);

  static native long createArray(long device, Input tensor);

  static native TensorType typeOfArray(long array);

  static native void waitForArray(long array);

  static native void readArray(long array, int dataType, ByteBuffer destination);

  static native void releaseArray(long array);

  static native long createOptions();

  static native void setDevice(long options, long device);

  static native void setPrecision(long options, int precision);

  static native void setDim(long options, byte[] name, long size);

  static native void setMaxDim(long options, byte[] name, long size);

  static native void addOutput(long options, byte[] name);

  static native void addState(long options, byte[] output, byte[] input);

  static native void setToken(long options, long token);

  static native void releaseOptions(long options);

  static native long loadFile(byte[] path, long options);

  static native long loadBytes(ByteBuffer bytes, long options);

  static native void save(long model, byte[] path, boolean currentState);

  static native long cloneModel(long model);

  static native long deviceOf(long model);

  static native long functionOf(long model, byte[] name);

  static native TensorInfo[] inputs(long model);

  static native TensorInfo[] outputs(long model);

  static native TensorInfo[] states(long model);

  static native byte[][] functions(long model);

  static native long[] run(long model, Input[] inputs, long token);

  static native long[] start(long model, Input[] inputs);

  static native long getState(long model, byte[] name);

  static native void setState(long model, Input value);

  static native void resetState(long model, byte[] name);

  static native void releaseModel(long model);
}
