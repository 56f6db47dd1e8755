package org.pumice;

import static org.pumice.NativeText.decode;

/**
 * What a device is.
 *
 * @param uri what {@link Device#open(String)} takes, such as {@code vulkan://0}
 * @param name the name that its driver gives it
 * @param type "discrete", "integrated", "virtual", "software" or "cpu"
 * @param vendor its maker
 * @param uuid its unique identifier, if its driver has one
 * @param memoryBytes the size of its memory
 */
public record DeviceInfo(
    String uri, String name, String type, String vendor, String uuid, long memoryBytes) {
  /** For the glue. */
  private DeviceInfo(byte[] uri, byte[] name, byte[] type, byte[] vendor, byte[] uuid, long bytes) {
    this(decode(uri), decode(name), decode(type), decode(vendor), decode(uuid), bytes);
  }
}
