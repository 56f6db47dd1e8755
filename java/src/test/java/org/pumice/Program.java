package org.pumice;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.net.URI;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.stream.Collectors;
import java.util.stream.Stream;

/** How a child process ended, and all that it printed. */
record Program(int status, String output) {
  static final String JAVA = Path.of(System.getProperty("java.home"), "bin", "java").toString();

  /** Runs a command in {@code folder}. One that hangs is killed, and fails the test. */
  static Program run(Path folder, Object... words) throws Exception {
    Process process =
        new ProcessBuilder(Stream.of(words).map(Object::toString).toList())
            .directory(folder.toFile())
            .redirectErrorStream(true)
            .start();
    FutureTask<byte[]> printed = new FutureTask<>(process.getInputStream()::readAllBytes);
    new Thread(printed).start();
    try {
      assertTrue(process.waitFor(2, TimeUnit.MINUTES), "it hangs: " + List.of(words));
      String output = new String(printed.get(), UTF_8);
      return new Program(process.exitValue(), output.replace(System.lineSeparator(), "\n"));
    } finally {
      process.destroyForcibly().waitFor();
    }
  }

  /** Runs a JVM that checks each use of JNI, and has {@code folder} for its temporary files. */
  static Program java(Path folder, Object... arguments) throws Exception {
    Stream<Object> start =
        Stream.of(
            JAVA,
            "-Xcheck:jni",
            // Those checks would report the instant for which PoCL holds the signals.
            "-XX:+AllowUserSignalHandlers",
            "-XX:TieredStopAtLevel=1",
            "-Duser.language=en",
            "-Djava.io.tmpdir=" + folder);
    return run(folder, Stream.concat(start, Stream.of(arguments)).toArray());
  }

  /** The class path of these tests, without JUnit. */
  static String classPath() {
    return Stream.of(Model.class, Program.class)
        .map(type -> type.getProtectionDomain().getCodeSource().getLocation())
        .map(url -> Path.of(URI.create(url.toString())).toString())
        .collect(Collectors.joining(File.pathSeparator));
  }
}
