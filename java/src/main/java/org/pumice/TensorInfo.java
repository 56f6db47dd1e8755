package org.pumice;

import static java.util.stream.Collectors.joining;

import java.util.List;
import java.util.Optional;
import java.util.stream.IntStream;

/**
 * A tensor as a model declares it.
 *
 * @param name its name
 * @param dataType the type of its elements
 * @param shape its axes, unless even their number is unknown
 */
public record TensorInfo(String name, DataType dataType, Optional<List<Dimension>> shape) {
  /**
   * The size of an axis.
   *
   * @param size the size, or -1 if it is open
   * @param name the name of an open size that has one, and else the empty string
   */
  public record Dimension(long size, String name) {
    /** {@return the size, or else its name, or else "?"} */
    @Override
    public String toString() {
      return size >= 0 ? Long.toString(size) : name.isEmpty() ? "?" : name;
    }
  }

  /** For the glue. */
  private TensorInfo(byte[] name, int dataType, boolean hasRank, long[] sizes, byte[][] names) {
    this(
        NativeText.decode(name),
        DataType.values()[dataType],
        hasRank ? Optional.of(dimensions(sizes, names)) : Optional.empty());
  }

  private static List<Dimension> dimensions(long[] sizes, byte[][] names) {
    return IntStream.range(0, sizes.length)
        .mapToObj(i -> new Dimension(sizes[i], names[i] == null ? "" : NativeText.decode(names[i])))
        .toList();
  }

  /** {@return text such as "images: f32[batch,8,8]"} */
  @Override
  public String toString() {
    String axes =
        shape.map(all -> all.stream().map(Dimension::toString).collect(joining(","))).orElse("...");
    return name + ": " + dataType + "[" + axes + "]";
  }
}
