package org.pumice;

import static java.nio.ByteOrder.LITTLE_ENDIAN;
import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;
import static java.nio.file.StandardCopyOption.ATOMIC_MOVE;
import static java.nio.file.StandardOpenOption.CREATE_NEW;
import static java.util.stream.Collectors.joining;

import java.io.BufferedOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.net.URLEncoder;
import java.nio.BufferUnderflowException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.regex.MatchResult;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.zip.ZipEntry;
import java.util.zip.ZipOutputStream;

/** NumPy's .npy and .npz files, for the {@link Launcher}. */
final class NumpyFiles {
  private static final byte[] MAGIC = "\223NUMPY".getBytes(ISO_8859_1);

  /** NumPy's names for the types up to f64, in the order of {@link DataType}. It has no bf16. */
  private static final List<String> CODES =
      List.of("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "", "f4", "f8");

  private NumpyFiles() {}

  static Tensor read(Path path) {
    try {
      if (Files.size(path) > Integer.MAX_VALUE - Byte.MAX_VALUE) {
        throw new InputException("it has 2 GiB or more, which no Java buffer holds");
      }
      return decode(ByteBuffer.wrap(Files.readAllBytes(path)).order(LITTLE_ENDIAN));
    } catch (IOException
        | InputException
        | BufferUnderflowException
        | NumberFormatException error) {
      String cause =
          error instanceof InputException
              ? error.getMessage()
              : error instanceof IOException ? error.toString() : "its header is damaged";
      throw new InputException(NativeText.quote(path) + " cannot be read: " + cause);
    }
  }

  private static Tensor decode(ByteBuffer file) {
    if (file.remaining() < MAGIC.length || !Arrays.equals(take(file, MAGIC.length), MAGIC)) {
      throw new InputException("it is not a .npy file");
    }
    int version = take(file, 2)[0];
    int headerSize = version == 1 ? Short.toUnsignedInt(file.getShort()) : file.getInt();
    String header = new String(take(file, headerSize), ISO_8859_1);

    String descr = entry(header, "descr", "['\"]?([^'\"]*)");
    int code = descr.matches("[<>|=].+") ? CODES.indexOf(descr.substring(1)) : -1;
    if (code < 0) {
      throw new InputException(
          "its type " + NativeText.quote(descr) + " is not one of plain numbers");
    }
    long[] shape =
        Pattern.compile("-?\\d+")
            .matcher(entry(header, "shape", "\\(([^)]*)\\)"))
            .results()
            .map(MatchResult::group)
            .mapToLong(Long::parseLong)
            .toArray();
    DataType type = DataType.values()[code];
    Tensor stored = Tensor.of(take(file, file.remaining()), type, shape);
    boolean isFortran = entry(header, "fortran_order", "(True|False)").equals("True");
    boolean isBigEndian = descr.startsWith(">");
    return isFortran || isBigEndian ? reorder(stored, isFortran, isBigEndian) : stored;
  }

  private static byte[] take(ByteBuffer file, int count) {
    if (count < 0 || count > file.remaining()) {
      throw new BufferUnderflowException();
    }
    byte[] bytes = new byte[count];
    file.get(bytes);
    return bytes;
  }

  /** The first group of {@code value}, where that follows a key of the header's dictionary. */
  private static String entry(String header, String key, String value) {
    Matcher match = Pattern.compile("['\"]" + key + "['\"]\\s*:\\s*" + value).matcher(header);
    if (!match.find()) {
      throw new InputException("its header has no " + key);
    }
    return match.group(1);
  }

  /** Makes the elements row-major and little-endian. */
  private static Tensor reorder(Tensor stored, boolean isFortran, boolean isBigEndian) {
    long[] shape = stored.shape();
    int size = stored.dataType().byteSize();
    Tensor tensor = Tensor.allocate(stored.dataType(), shape);
    ByteBuffer source = stored.buffer();
    ByteBuffer destination = tensor.buffer();
    for (int i = 0; i < tensor.count(); i++) {
      int start = size * (isFortran ? columnMajor(i, shape) : i);
      for (int part = 0; part < size; part++) {
        destination.put(source.get(start + (isBigEndian ? size - 1 - part : part)));
      }
    }
    return tensor;
  }

  private static int columnMajor(int rowMajor, long[] shape) {
    long rest = rowMajor;
    long index = 0;
    for (int axis = shape.length - 1; axis >= 0; axis--) {
      index = index * shape[axis] + rest % shape[axis];
      rest /= shape[axis];
    }
    return (int) index;
  }

  /** Writes a .npz file, and replaces an old one only once it is whole. */
  static void write(Path path, Map<String, Tensor> tensors) {
    Path unfinished = path.resolveSibling(UUID.randomUUID() + ".part");
    try {
      try (ZipOutputStream archive =
          new ZipOutputStream(
              new BufferedOutputStream(Files.newOutputStream(unfinished, CREATE_NEW)))) {
        for (Map.Entry<String, Tensor> named : tensors.entrySet()) {
          archive.putNextEntry(new ZipEntry(memberName(named.getKey()) + ".npy"));
          encode(named.getValue().to(storedType(named.getValue().dataType())), archive);
        }
      }
      Files.move(unfinished, path, ATOMIC_MOVE);
    } catch (IOException error) {
      throw new PumiceException(NativeText.quote(path) + " cannot be written", error);
    } finally {
      unfinished.toFile().delete();
    }
  }

  /** A name that could leave the folder that the archive is unpacked in is percent-encoded. */
  private static String memberName(String name) {
    boolean isSafe = !Pattern.compile("^/|^.:/|(^|/)\\.\\./|[\\\\\\p{Cntrl}]").matcher(name).find();
    return isSafe ? name : URLEncoder.encode(name, UTF_8).replace("+", "%20");
  }

  /** The type itself, or one of NumPy's that holds all of its values. */
  private static DataType storedType(DataType type) {
    return switch (type) {
      case I2, I4 -> DataType.I8;
      case U2, U4 -> DataType.U8;
      default -> type == DataType.BF16 || type.kind == DataType.Kind.OPAQUE ? DataType.F32 : type;
    };
  }

  private static void encode(Tensor tensor, OutputStream stream) throws IOException {
    String sizes = Arrays.stream(tensor.shape()).mapToObj(size -> size + ",").collect(joining());
    String code = CODES.get(tensor.dataType().ordinal());
    String header = "{'descr': '<" + code + "', 'fortran_order': False, 'shape': (" + sizes + ")}";
    // Spaces and a newline bring the elements to a multiple of 64 bytes from the start.
    ByteBuffer start = ByteBuffer.allocate(MAGIC.length + 4).order(LITTLE_ENDIAN);
    header += " ".repeat(Math.floorMod(-(start.capacity() + header.length() + 1), 64)) + "\n";
    stream.write(start.put(MAGIC).put(new byte[] {1, 0}).putShort((short) header.length()).array());
    stream.write(header.getBytes(ISO_8859_1));
    stream.write(tensor.toByteArray());
  }
}
