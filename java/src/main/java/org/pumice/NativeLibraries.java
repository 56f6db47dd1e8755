package org.pumice;

import java.io.IOException;
import java.io.InputStream;
import java.util.List;

/** Loads the native libraries that are inside the jar. */
final class NativeLibraries {
  /** In the order of loading. The second needs the first, which the system then need not seek. */
  private static final List<String> NAMES = List.of("pumice", "pumice_jni");

  private NativeLibraries() {}

  static void load() {
    String platform = platform(System.getProperty("os.name"), System.getProperty("os.arch"));
    try (ScratchFolder folder = new ScratchFolder()) {
      for (String name : NAMES) {
        String file = System.mapLibraryName(name);
        try (InputStream bytes =
            Native.class.getResourceAsStream("native/" + platform + "/" + file)) {
          if (bytes == null) {
            throw new UnsatisfiedLinkError(
                "this jar of Pumice has no " + file + " for " + platform);
          }
          System.load(folder.write(file, bytes).toString());
        }
      }
    } catch (IOException error) {
      String message = "Pumice cannot unpack its libraries into java.io.tmpdir: " + error;
      throw (Error) new UnsatisfiedLinkError(message).initCause(error);
    }
  }

  /** The name of a system's folder in the jar, from the JVM's names for it and its processor. */
  static String platform(String system, String processor) {
    boolean isMac = system.startsWith("Mac");
    String family =
        isMac
            ? "macos"
            : system.startsWith("Windows") ? "windows" : system.equals("Linux") ? "linux" : system;
    return switch (processor) {
      case "amd64" -> family + "-x86_64";
      case "aarch64" -> family + (isMac ? "-arm64" : "-aarch64");
      default -> family + "-" + processor;
    };
  }
}
