package org.pumice;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.pumice.Checks.assertRefused;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import java.util.zip.ZipFile;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class NumpyFilesTest {
  @TempDir Path folder;

  private Path file(String descr, String order, String shape, int... bytes) throws IOException {
    String header =
        "{'descr': " + descr + ", 'fortran_order': " + order + ", 'shape': " + shape + ", }\n";
    StringBuilder text =
        new StringBuilder("\223NUMPY\1\0" + (char) header.length() + "\0" + header);
    IntStream.of(bytes).forEach(value -> text.append((char) value));
    return Files.writeString(folder.resolve("x.npy"), text, StandardCharsets.ISO_8859_1);
  }

  @Test
  void everyOrderGivesTheSameTensor() throws IOException {
    int[] expected = {1, 2, 3, 4, 5, 6};
    assertArrayEquals(
        expected, NumpyFiles.read(file("'|u1'", "False", "(2, 3)", expected)).toIntArray());
    assertArrayEquals(
        expected, NumpyFiles.read(file("'|u1'", "True", "(2, 3)", 1, 4, 2, 5, 3, 6)).toIntArray());
    Tensor swapped = NumpyFiles.read(file("'>i2'", "True", "(2, 1, 2)", 0, 1, 0, 3, 0, 2, 1, 0));
    assertEquals("i16[2,1,2]", swapped.toString());
    assertArrayEquals(new int[] {1, 2, 3, 256}, swapped.toIntArray());
    assertEquals("bool[]", NumpyFiles.read(file("'|b1'", "False", "()", 1)).toString());
  }

  @Test
  void badFilesAreRefused() {
    assertRefused(
        InputException.class, "1 bytes", () -> NumpyFiles.read(file("'<i2'", "False", "(1,)", 0)));
    assertRefused(
        InputException.class, "<c8", () -> NumpyFiles.read(file("'<c8'", "False", "(0,)")));
    assertRefused(
        InputException.class,
        "plain",
        () -> NumpyFiles.read(file("[('a', '<f4')]", "False", "(0,)")));
    assertRefused(
        InputException.class, "negative", () -> NumpyFiles.read(file("'<f4'", "False", "(-1,)")));
    assertRefused(InputException.class, "not a .npy", () -> NumpyFiles.read(Checks.DIGITS));
    assertRefused(InputException.class, "absent", () -> NumpyFiles.read(folder.resolve("absent")));
  }

  @Test
  void namesCannotLeaveTheArchive() throws IOException {
    Tensor one = Tensor.of(new float[] {1}).to(DataType.BF16);
    NumpyFiles.write(folder.resolve("y.npz"), Map.of("../up", one, "dense/bias:0", one));
    try (ZipFile archive = new ZipFile(folder.resolve("y.npz").toFile())) {
      List<String> names = archive.stream().map(Object::toString).sorted().toList();
      assertEquals(List.of("..%2Fup.npy", "dense/bias:0.npy"), names);
    }
    assertEquals(List.of("y.npz"), Checks.namesIn(folder));
  }
}
