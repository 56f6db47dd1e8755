package org.pumice;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.lang.management.ManagementFactory;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.List;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import javax.management.ObjectName;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.condition.DisabledOnOs;
import org.junit.jupiter.api.condition.OS;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.pumice.ExitingProgram.Ending;

/** How the libraries come into a JVM, and how it ends. */
class ProcessTest {
  @TempDir Path temporary;

  private static Program exit(Path folder, String uri, Ending ending, int delay) throws Exception {
    return Program.java(
        folder, "-cp", Program.classPath(), ExitingProgram.class.getName(), uri, ending, delay);
  }

  @OnEachDevice
  @Timeout(value = 1, unit = TimeUnit.HOURS)
  void exitingWithWorkInFlightIsClean(String uri) throws Exception {
    Path folder = Files.createDirectory(temporary.resolve("mes données"));
    Random random = new Random(1);
    List<Callable<Program>> exits = new ArrayList<>();
    List<Program> expected = new ArrayList<>();
    for (int i = 0; i < Integer.getInteger("pumice.exits"); i++) {
      Ending ending = Ending.values()[i % Ending.values().length];
      int delay = random.nextInt(100);
      exits.add(() -> exit(folder, uri, ending, delay));
      expected.add(new Program(ending.status, "42.0\n"));
    }
    // Several at once, so that they also unpack their libraries side by side.
    ExecutorService pool = Executors.newFixedThreadPool(3);
    List<Future<Program>> results = pool.invokeAll(exits);
    pool.shutdown();
    for (int i = 0; i < results.size(); i++) {
      assertEquals(expected.get(i), results.get(i).get(), "exit " + i);
    }
    // On Windows each process leaves its libraries for the next to delete.
    if (OS.WINDOWS.isCurrentOs()) {
      exit(folder, uri, Ending.RETURN, 0);
    }
    assertEquals(OS.WINDOWS.isCurrentOs() ? 1 : 0, Checks.namesIn(folder).size());
  }

  @OnEachDevice
  @DisabledOnOs(OS.WINDOWS)
  void driversLeaveTheJvmItsSignals(String uri) throws Exception {
    Device.list();
    // A size of its own, so that no cache spares the driver from compiling.
    int size = 1 + new Random().nextInt(1 << 16);
    try (Model model = Models.load(Models.DOUBLE.replace("?", Integer.toString(size)), uri)) {
      Models.call(model, new float[size]);
    }
    ObjectName commands = new ObjectName("com.sun.management:type=DiagnosticCommand");
    String report =
        (String) ManagementFactory.getPlatformMBeanServer().invoke(commands, "vmInfo", null, null);
    List<String> handlers =
        report
            .lines()
            .filter(line -> line.matches("\\s*SIG(SEGV|BUS|FPE|ILL|INT|TERM): .*"))
            .toList();
    assertEquals(6, handlers.size(), report);
    assertEquals(
        List.of(),
        handlers.stream().filter(line -> !line.matches(".*(libjvm|SIG_IGN).*")).toList());
  }

  @Test
  void onlyAbandonedFoldersAreDeleted() throws Exception {
    for (String name : List.of("pumice-java-abandoned", "pumice-java-in-use", "unrelated")) {
      Files.createFile(Files.createDirectory(temporary.resolve(name)).resolve("lock"));
      Files.createFile(temporary.resolve(name).resolve("pumice.dll"));
    }
    Files.createFile(Files.createDirectory(temporary.resolve("pumice-java-new")).resolve("lock"));
    try (FileChannel lock =
        FileChannel.open(temporary.resolve("pumice-java-in-use/lock"), StandardOpenOption.WRITE)) {
      lock.lock();
      assertEquals(new Program(0, "42.0\n"), exit(temporary, "cpu", Ending.RETURN, 0));
    }
    List<String> left =
        Checks.namesIn(temporary).stream().filter(name -> !name.matches(".*\\d")).toList();
    assertEquals(List.of("pumice-java-in-use", "pumice-java-new", "unrelated"), left);
  }

  @Test
  void messagesReachTheLogger() throws Exception {
    Files.writeString(
        temporary.resolve("logging.properties"),
        """
        handlers = java.util.logging.ConsoleHandler
        java.util.logging.ConsoleHandler.level = ALL
        org.pumice.level = FINE
        """);
    String logging = "-Djava.util.logging.config.file=logging.properties";
    Program program =
        Program.java(
            temporary,
            logging,
            "-cp",
            Program.classPath(),
            ExitingProgram.class.getName(),
            "cpu",
            Ending.RETURN,
            0);
    assertEquals(0, program.status());
    assertTrue(program.output().contains("FINE: after "), program.output());
  }

  @Test
  void anotherClassLoaderGetsItsOwnBinding() throws Exception {
    URL[] classes = {Model.class.getProtectionDomain().getCodeSource().getLocation()};
    try (URLClassLoader loader =
        new URLClassLoader(classes, ClassLoader.getPlatformClassLoader())) {
      Object devices = loader.loadClass(Device.class.getName()).getMethod("list").invoke(null);
      assertEquals(Device.list().toString(), devices.toString());
    }
  }

  @ParameterizedTest
  @CsvSource({
    "Linux, amd64, linux-x86_64",
    "Linux, aarch64, linux-aarch64",
    "Windows 11, amd64, windows-x86_64",
    "Mac OS X, aarch64, macos-arm64"
  })
  void eachSystemFindsItsFolder(String system, String processor, String folder) {
    assertEquals(folder, NativeLibraries.platform(system, processor));
  }
}
