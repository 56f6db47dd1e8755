package org.pumice;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;

/**
 * Row-major elements in a direct buffer, which Pumice reads where they lie. The collector frees it,
 * so there is nothing to close.
 *
 * <p>Elements that do not fill the shape exactly are an {@link InputException}. A tensor of 2 GiB
 * or more, which no buffer holds, is an {@link UnsupportedException}.
 */
public final class Tensor implements Value {
  private final TensorType type;
  private final ByteBuffer bytes;

  private Tensor(TensorType type, ByteBuffer bytes) {
    this.type = type;
    this.bytes = bytes;
  }

  /**
   * Copies an array into a tensor of f32.
   *
   * @param values the elements, in row-major order
   * @param shape the size of each axis
   * @return the tensor
   */
  public static Tensor of(float[] values, long... shape) {
    Tensor tensor = allocateFor(values.length, DataType.F32, shape);
    tensor.buffer().asFloatBuffer().put(values);
    return tensor;
  }

  /**
   * Copies an array into a tensor of f64.
   *
   * @param values the elements, in row-major order
   * @param shape the size of each axis
   * @return the tensor
   */
  public static Tensor of(double[] values, long... shape) {
    Tensor tensor = allocateFor(values.length, DataType.F64, shape);
    tensor.buffer().asDoubleBuffer().put(values);
    return tensor;
  }

  /**
   * Copies an array into a tensor of i32.
   *
   * @param values the elements, in row-major order
   * @param shape the size of each axis
   * @return the tensor
   */
  public static Tensor of(int[] values, long... shape) {
    Tensor tensor = allocateFor(values.length, DataType.I32, shape);
    tensor.buffer().asIntBuffer().put(values);
    return tensor;
  }

  /**
   * Copies an array into a tensor of i64.
   *
   * @param values the elements, in row-major order
   * @param shape the size of each axis
   * @return the tensor
   */
  public static Tensor of(long[] values, long... shape) {
    Tensor tensor = allocateFor(values.length, DataType.I64, shape);
    tensor.buffer().asLongBuffer().put(values);
    return tensor;
  }

  /**
   * Copies an array into a tensor of bool.
   *
   * @param values the elements, in row-major order
   * @param shape the size of each axis
   * @return the tensor
   */
  public static Tensor of(boolean[] values, long... shape) {
    Tensor tensor = allocateFor(values.length, DataType.BOOL, shape);
    for (int i = 0; i < values.length; i++) {
      tensor.bytes.put(i, (byte) (values[i] ? 1 : 0));
    }
    return tensor;
  }

  /**
   * Copies bytes into a tensor of any type, such as the u8 of an image.
   *
   * @param bytes the elements, in row-major order and little-endian
   * @param dataType their type
   * @param shape the size of each axis
   * @return the tensor
   */
  public static Tensor of(byte[] bytes, DataType dataType, long... shape) {
    TensorType type = new TensorType(dataType, shape);
    requireBytes(type, bytes.length);
    Tensor tensor = allocate(type);
    tensor.buffer().put(bytes);
    return tensor;
  }

  /**
   * Makes a tensor over a buffer's remaining bytes, with no copy. Each call reads what they are
   * then.
   *
   * @param buffer a direct buffer, in {@linkplain ByteOrder#nativeOrder the machine's byte order}
   * @param dataType the type of the elements
   * @param shape the size of each axis
   * @return the tensor
   */
  public static Tensor wrap(ByteBuffer buffer, DataType dataType, long... shape) {
    if (!buffer.isDirect()) {
      throw new InputException(
          "the buffer is not direct; use ByteBuffer.allocateDirect or Tensor.of");
    }
    if (buffer.order() != ByteOrder.nativeOrder() && dataType.byteSize() > 1) {
      throw new InputException(
          "the buffer is big-endian; call order(ByteOrder.nativeOrder()) on it before it is"
              + " filled");
    }
    TensorType type = new TensorType(dataType, shape);
    requireBytes(type, buffer.remaining());
    return new Tensor(type, buffer.slice());
  }

  /**
   * Makes a tensor of zeros, to be filled through {@link #buffer}.
   *
   * @param dataType the type of the elements
   * @param shape the size of each axis
   * @return the tensor
   */
  public static Tensor allocate(DataType dataType, long... shape) {
    return allocate(new TensorType(dataType, shape));
  }

  static Tensor allocate(TensorType type) {
    if (type.byteSize() > Integer.MAX_VALUE) {
      throw new UnsupportedException(type + " takes 2 GiB or more, which no Java buffer holds");
    }
    return new Tensor(type, ByteBuffer.allocateDirect((int) type.byteSize()));
  }

  private static Tensor allocateFor(int count, DataType dataType, long[] shape) {
    TensorType type = new TensorType(dataType, shape);
    if (type.byteSize() / dataType.byteSize() != count) {
      throw new InputException(count + " values do not make a tensor of " + type);
    }
    return allocate(type);
  }

  private static void requireBytes(TensorType type, int bytes) {
    if (type.byteSize() != bytes) {
      throw new InputException(bytes + " bytes do not make a tensor of " + type);
    }
  }

  @Override
  public DataType dataType() {
    return type.dataType();
  }

  @Override
  public long[] shape() {
    return type.shape().clone();
  }

  /** {@return a new view of the elements themselves, in the machine's byte order} */
  public ByteBuffer buffer() {
    return bytes.duplicate().order(ByteOrder.nativeOrder());
  }

  /**
   * Converts the elements. They are rounded to a float type, and must fit any other exactly.
   *
   * @param dataType the new type
   * @return a new tensor, or this one if it has that type
   * @throws InputException for a fraction or a value out of range
   * @throws UnsupportedException for the floats of 4 and 8 bits
   */
  public Tensor to(DataType dataType) {
    if (dataType == dataType()) {
      return this;
    }
    Elements source = elements();
    Tensor converted = allocate(dataType, type.shape());
    Elements destination = converted.elements();
    for (int i = 0, count = count(); i < count; i++) {
      destination.copy(i, source);
    }
    return converted;
  }

  /** {@return a copy of the elements, {@linkplain #to converted} to f32} */
  public float[] toFloatArray() {
    float[] values = new float[count()];
    to(DataType.F32).buffer().asFloatBuffer().get(values);
    return values;
  }

  /** {@return a copy of the elements, {@linkplain #to converted} to f64} */
  public double[] toDoubleArray() {
    double[] values = new double[count()];
    to(DataType.F64).buffer().asDoubleBuffer().get(values);
    return values;
  }

  /** {@return a copy of the elements, {@linkplain #to converted} to i32} */
  public int[] toIntArray() {
    int[] values = new int[count()];
    to(DataType.I32).buffer().asIntBuffer().get(values);
    return values;
  }

  /** {@return a copy of the elements, {@linkplain #to converted} to i64} */
  public long[] toLongArray() {
    long[] values = new long[count()];
    to(DataType.I64).buffer().asLongBuffer().get(values);
    return values;
  }

  /** {@return a copy of the elements, {@linkplain #to converted} to bool} */
  public boolean[] toBooleanArray() {
    ByteBuffer flags = to(DataType.BOOL).bytes;
    boolean[] values = new boolean[count()];
    for (int i = 0; i < values.length; i++) {
      values[i] = flags.get(i) != 0;
    }
    return values;
  }

  /** {@return a copy of the elements' bytes, which are little-endian} */
  public byte[] toByteArray() {
    byte[] copy = new byte[bytes.capacity()];
    bytes.get(0, copy);
    return copy;
  }

  /** {@return the type and the shape, such as "f32[2,3]"} */
  @Override
  public String toString() {
    return type.toString();
  }

  int count() {
    return bytes.capacity() / dataType().byteSize();
  }

  Elements elements() {
    return new Elements(dataType(), buffer());
  }

  Native.Input asInput(byte[] name) {
    return new Native.Input(name, dataType().ordinal(), type.shape(), bytes, 0);
  }
}
