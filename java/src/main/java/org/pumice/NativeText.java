package org.pumice;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.net.URLDecoder;
import java.nio.file.FileSystems;
import java.nio.file.Path;

/** Names and paths, as the bytes that the C interface takes. */
final class NativeText {
  private NativeText() {}

  static String decode(byte[] text) {
    return new String(text, UTF_8);
  }

  /** Refuses text that C would read as some other text. */
  static byte[] encode(String text) {
    if (text.indexOf('\0') >= 0) {
      throw new InputException(quote(text) + " has a NUL character");
    }
    byte[] bytes = text.getBytes(UTF_8);
    if (!decode(bytes).equals(text)) {
      throw new InputException(quote(text) + " has half of a surrogate pair");
    }
    return bytes;
  }

  static byte[] encode(Path path) {
    if (path.getFileSystem() != FileSystems.getDefault()) {
      throw new InputException(quote(path.toUri()) + " is not in the system's own file system");
    }
    if (File.separatorChar == '\\') {
      return encode(path.toAbsolutePath().toString());
    }
    // Elsewhere a file's name is bytes in no one encoding. Only its URI gives those, as %XX.
    String escaped = path.toUri().getRawPath().replace("+", "%2B");
    return URLDecoder.decode(escaped, ISO_8859_1).getBytes(ISO_8859_1);
  }

  static String quote(Object text) {
    return '"' + printable(text.toString()) + '"';
  }

  /** Escapes control characters, so that a model's names cannot steer a terminal. */
  static String printable(String text) {
    StringBuilder escaped = new StringBuilder();
    for (char character : text.toCharArray()) {
      if (Character.isISOControl(character)) {
        escaped.append(String.format("\\x%02x", (int) character));
      } else {
        escaped.append(character);
      }
    }
    return escaped.toString();
  }
}
