package org.pumice;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.nio.file.FileSystem;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.jar.JarEntry;
import java.util.jar.JarInputStream;
import java.util.jar.JarOutputStream;
import java.util.jar.Manifest;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import javax.tools.ToolProvider;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** What {@code pumice compile --emit jar} makes. */
class ModelJarTest {
  private static final String COMMAND = System.getProperty("pumice.command");

  @TempDir static Path temporary;
  private static Path folder;

  private static Program compile(Object... arguments) throws Exception {
    Stream<Object> start = Stream.of(COMMAND, "compile", "--emit", "jar", "--device", "cpu");
    return Program.run(folder, Stream.concat(start, Stream.of(arguments)).toArray());
  }

  private static void assertSays(int status, String words, Program program) {
    assertTrue(program.status() == status && program.output().contains(words), program.toString());
  }

  @BeforeAll
  static void compileDigits() throws Exception {
    folder = Files.createDirectory(temporary.resolve("mes modèles"));
    assertSays(0, "Wrote digits.jar", compile(Checks.DIGITS, "-o", "digits.jar"));
  }

  @OnEachDevice
  void itRunsAsProgram(String uri) throws Exception {
    Program program =
        Program.java(folder, "-jar", "digits.jar", "--input", Checks.SEVEN, "--device", uri);
    assertSays(0, "digit: i64[1]\n  [7]\nprobabilities: f32[1,10]\n  [0.010", program);
  }

  @Test
  void theProgramSaysWhatItTakes() throws Exception {
    assertSays(
        0, "images: f32[batch,8,8]", Program.java(folder, "-jar", "digits.jar", "--device", "cpu"));
    assertSays(
        1, "Error: \"--fast\" is no option", Program.java(folder, "-jar", "digits.jar", "--fast"));
  }

  @Test
  void theExampleNeedsOnlyTheJar() throws Exception {
    Path example = Checks.ROOT.resolve("examples/Classify.java");
    String[] javac = {
      "-Xlint:all",
      "-Werror",
      "-cp",
      folder + "/digits.jar",
      "-d",
      folder.toString(),
      example.toString()
    };
    assertEquals(0, ToolProvider.getSystemJavaCompiler().run(null, null, null, javac));
    Program program =
        Program.java(
            folder,
            "-cp",
            "digits.jar" + File.pathSeparator + ".",
            "Classify",
            Checks.DIGITS,
            "cpu");
    assertEquals(new Program(0, "7, with probability 0.98\n"), program);
  }

  @Test
  void theManualsProgramRuns() throws Exception {
    String page = Files.readString(Checks.ROOT.resolve("docs/java.md"));
    Matcher snippet = Pattern.compile("(?s)```java\r?\n(import .*?)```").matcher(page);
    assertTrue(snippet.find());
    Files.writeString(folder.resolve("Digit.java"), snippet.group(1));
    assertEquals(new Program(0, "1\n"), Program.java(folder, "-cp", "digits.jar", "Digit.java"));
  }

  @Test
  void anotherJarCanBeTheRuntime() throws Exception {
    Files.writeString(folder.resolve("double.mlir"), Models.DOUBLE);
    assertSays(0, "double.jar", compile("double.mlir", "--runtime", "digits.jar", "--name", "é"));
    // A stream checks more of the format than the class loader does.
    List<String> models = new ArrayList<>();
    try (JarInputStream jar =
        new JarInputStream(Files.newInputStream(folder.resolve("double.jar")))) {
      assertEquals(
          Pumice.version(),
          jar.getManifest().getMainAttributes().getValue("Implementation-Version"));
      for (JarEntry entry; (entry = jar.getNextJarEntry()) != null; ) {
        if (entry.getName().startsWith(Model.BUNDLED)) {
          models.add(entry.getName());
        }
      }
    }
    assertEquals(List.of(Model.BUNDLED + "main", Model.BUNDLED + "é.pumice"), models);

    // Integers are converted for the input, and the command reads what the jar writes.
    NumpyFiles.write(folder.resolve("in.npz"), Map.of("x", Tensor.of(new long[] {1, 2}, 2)));
    try (FileSystem archive = FileSystems.newFileSystem(folder.resolve("in.npz"))) {
      Files.copy(archive.getPath("x.npy"), folder.resolve("x.npy"));
    }
    assertSays(
        0,
        "[2.0, 4.0]",
        Program.java(
            folder, "-jar", "double.jar", "-i", "x=x.npy", "-o", "y.npz", "--device", "cpu"));
    assertSays(
        0,
        "[4, 8]",
        Program.run(
            folder, COMMAND, "run", "double.mlir", "--input", "x=y.npz", "--device", "cpu"));
  }

  @Test
  void unfitRuntimesAndNamesAreRefused() throws Exception {
    Manifest manifest = new Manifest();
    manifest.getMainAttributes().putValue("Manifest-Version", "1.0");
    manifest.getMainAttributes().putValue("Implementation-Version", "0.0.1");
    new JarOutputStream(Files.newOutputStream(folder.resolve("other.jar")), manifest).close();
    try (JarOutputStream old =
        new JarOutputStream(Files.newOutputStream(folder.resolve("old.jar")), manifest)) {
      old.putNextEntry(new JarEntry("org/pumice/native/linux-x86_64/libpumice.so"));
    }
    assertSays(1, "not a jar of Pumice", compile(Checks.DIGITS, "--runtime", "other.jar"));
    assertSays(1, "0.0.1", compile(Checks.DIGITS, "--runtime", "old.jar"));
    assertSays(
        1, "runtime itself", compile(Checks.DIGITS, "--runtime", "digits.jar", "-o", "digits.jar"));
    assertSays(1, "cannot name", compile(Checks.DIGITS, "--name", "../up"));
    assertFalse(Files.exists(folder.resolve("model.jar")));
  }
}
