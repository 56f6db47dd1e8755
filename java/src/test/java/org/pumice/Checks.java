package org.pumice;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Path;
import java.util.List;
import java.util.function.BooleanSupplier;
import java.util.stream.Stream;
import org.junit.jupiter.api.function.Executable;

/** What the tests share. */
final class Checks {
  static final Path ROOT = Path.of(System.getProperty("pumice.root"));
  static final Path DIGITS = ROOT.resolve("examples/digits/model.onnx");
  static final Path SEVEN = ROOT.resolve("examples/digits/seven.npy");

  private Checks() {}

  static Stream<String> devices() {
    return Stream.of(System.getProperty("pumice.devices").split(","));
  }

  static <T extends Throwable> T assertRefused(Class<T> kind, String words, Executable call) {
    T error = assertThrows(kind, call);
    assertEquals(kind, error.getClass());
    assertTrue(error.getMessage().contains(words), error.getMessage());
    return error;
  }

  static void eventually(BooleanSupplier condition) throws InterruptedException {
    for (int tries = 0; !condition.getAsBoolean(); tries++) {
      assertTrue(tries < 6000, "it never came true");
      Thread.sleep(10);
    }
  }

  static List<String> namesIn(Path folder) {
    return Stream.of(folder.toFile().list()).sorted().toList();
  }
}
