package org.pumice;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.pumice.Checks.assertRefused;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.EnumSource;

class TensorTest {
  @Test
  void arraysComeBackAsTheyWent() {
    float[] floats = {1.5f, -0f, Float.NaN};
    assertArrayEquals(floats, Tensor.of(floats, 3).toFloatArray());
    double[] doubles = {0.1, Double.MIN_VALUE};
    assertArrayEquals(doubles, Tensor.of(doubles, 1, 2).toDoubleArray());
    int[] ints = {Integer.MIN_VALUE};
    assertArrayEquals(ints, Tensor.of(ints).toIntArray());
    long[] longs = {Long.MAX_VALUE, -1};
    assertArrayEquals(longs, Tensor.of(longs, 2).toLongArray());
    boolean[] flags = {true, false};
    assertArrayEquals(flags, Tensor.of(flags, 2).toBooleanArray());
    assertArrayEquals(
        new int[] {255, 1}, Tensor.of(new byte[] {-1, 1}, DataType.U8, 2).toIntArray());
  }

  @Test
  void changingTheShapeArrayChangesNoTensor() {
    long[] shape = {2, 3};
    Tensor tensor = Tensor.allocate(DataType.F16, shape);
    shape[0] = 9;
    tensor.shape()[1] = 9;
    assertEquals("f16[2,3]", tensor.toString());
  }

  @Test
  void wrappingSharesTheRemainingBytes() {
    ByteBuffer buffer = ByteBuffer.allocateDirect(16).order(ByteOrder.nativeOrder());
    Tensor tensor = Tensor.wrap(buffer.position(4).limit(12), DataType.F32, 2);
    buffer.putFloat(1).putFloat(2);
    assertArrayEquals(new float[] {1, 2}, tensor.toFloatArray());
  }

  @Test
  void whatCouldBeMisreadIsRefused() {
    ByteBuffer direct = ByteBuffer.allocateDirect(8);
    assertRefused(InputException.class, "big-endian", () -> Tensor.wrap(direct, DataType.F32, 2));
    assertRefused(InputException.class, "8 bytes", () -> Tensor.wrap(direct, DataType.U8, 7));
    assertRefused(
        InputException.class, "not direct", () -> Tensor.wrap(ByteBuffer.allocate(1), DataType.U8));
    assertRefused(InputException.class, "3 values", () -> Tensor.of(new float[3], 2, 2));
    assertRefused(InputException.class, "negative", () -> Tensor.of(new float[1], -1, -1));
    assertRefused(
        InputException.class, "0 values", () -> Tensor.of(new float[0], 1L << 32, 1L << 32));
    assertRefused(
        UnsupportedException.class, "2 GiB", () -> Tensor.allocate(DataType.F32, 1 << 29));
    assertRefused(
        UnsupportedException.class,
        "f8e5m2",
        () -> Tensor.allocate(DataType.F8E5M2).toFloatArray());
  }

  @ParameterizedTest
  @CsvSource({
    "BOOL, 0, 1",
    "I2, -2, 1",
    "U4, 0, 15",
    "I8, -128, 127",
    "U8, 0, 255",
    "I16, -32768, 32767",
    "U16, 0, 65535",
    "I32, -2147483648, 2147483647",
    "U32, 0, 4294967295"
  })
  void integersConvertExactlyOrNotAtAll(DataType type, long least, long most) {
    long[] ends = {least, most};
    assertArrayEquals(ends, Tensor.of(ends, 2).to(type).toLongArray());
    assertArrayEquals(ends, Tensor.of(ends, 2).to(DataType.F64).to(type).toLongArray());
    for (double wrong : new double[] {least - 1, most + 1, 0.5, Double.NaN, 1e300}) {
      assertRefused(
          InputException.class, "cannot hold", () -> Tensor.of(new double[] {wrong}).to(type));
    }
  }

  @Test
  void theWidestIntegersKeepTheirSigns() {
    Tensor large = Tensor.of(new double[] {0x1.8p63}).to(DataType.U64);
    assertEquals(0xc000000000000000L, large.buffer().getLong());
    assertEquals(0x1.8p63, large.toDoubleArray()[0]);
    assertRefused(InputException.class, "13835058055282163712", large::toLongArray);
    assertRefused(InputException.class, "-1", () -> Tensor.of(new long[] {-1}).to(DataType.U64));
    assertRefused(
        InputException.class, "i64", () -> Tensor.of(new double[] {0x1p63}).toLongArray());
  }

  /**
   * The library's own conversions are the reference, on every value and on both sides of every tie.
   */
  @ParameterizedTest
  @EnumSource(names = {"F16", "BF16"})
  void shortFloatsConvertAsTheLibraryDoes(DataType type) {
    Tensor all = Tensor.allocate(type, 1 << 16);
    for (int bits = 0; bits < 1 << 16; bits++) {
      all.buffer().putShort(2 * bits, (short) bits);
    }
    float[] values = convertInLibrary(all, DataType.F32).toFloatArray();
    assertArrayEquals(values, all.toFloatArray());

    float[] nearTies = new float[3 * values.length];
    for (int i = 1; i < values.length; i++) {
      float step =
          Float.isInfinite(values[i]) ? values[i - 1] - values[i - 2] : values[i] - values[i - 1];
      float tie = values[i - 1] + step / 2;
      nearTies[3 * i] = Math.nextDown(tie);
      nearTies[3 * i + 1] = tie;
      nearTies[3 * i + 2] = Math.nextUp(tie);
    }
    Tensor floats = Tensor.of(nearTies, nearTies.length);
    assertArrayEquals(
        convertInLibrary(floats, type).toFloatArray(), floats.to(type).toFloatArray());
  }

  private static Tensor convertInLibrary(Tensor tensor, DataType type) {
    String text =
        """
        func.func @main(%x: tensor<?xFROM>) -> tensor<?xTO> {
          %0 = stablehlo.convert %x : (tensor<?xFROM>) -> tensor<?xTO>
          return %0 : tensor<?xTO>
        }
        """;
    text = text.replace("FROM", tensor.dataType().toString()).replace("TO", type.toString());
    try (Model model = Models.load(text, "cpu")) {
      return model.run(Map.of("x", tensor)).get("result0");
    }
  }

  /**
   * The library names the type that it was given, and would refuse a wrong number of bytes first.
   */
  @ParameterizedTest
  @EnumSource(names = "F32", mode = EnumSource.Mode.EXCLUDE)
  void eachTypeIsTheLibrarysOfThatName(DataType type) {
    Tensor tensor = Tensor.allocate(type, 3);
    try (Model model = Models.load(Models.DOUBLE, "cpu");
        Device device = model.device();
        DeviceArray array = device.upload(tensor)) {
      assertEquals(type, array.dataType());
      assertRefused(InputException.class, " " + type, () -> model.run(Map.of("x", array)));
    }
  }
}
