package org.pumice;

import static java.util.Objects.requireNonNull;
import static org.pumice.NativeText.encode;

import java.util.List;
import java.util.function.LongConsumer;
import java.util.function.LongFunction;
import java.util.function.Supplier;
import java.util.stream.Stream;

/**
 * How a model is loaded. Options never change: each method gives new ones.
 *
 * <pre>{@code
 * LoadOptions.defaults().withDevice("vulkan://0").withState("present.*", "past_key_values.*")
 * }</pre>
 */
public final class LoadOptions {
  private static final LoadOptions DEFAULTS =
      new LoadOptions(opening(Device::open), List.of(), List.of());

  /** Each setting is applied to the address of a {@code pumice_options}. */
  private final LongConsumer deviceSetting;

  private final List<LongConsumer> settings;

  private final List<CancellationToken> tokens;

  private LoadOptions(
      LongConsumer deviceSetting, List<LongConsumer> settings, List<CancellationToken> tokens) {
    this.deviceSetting = deviceSetting;
    this.settings = settings;
    this.tokens = tokens;
  }

  /** {@return the options that load a model as it is, on the default device} */
  public static LoadOptions defaults() {
    return DEFAULTS;
  }

  /**
   * Chooses the device.
   *
   * @param device one that is still open when the model is loaded
   * @return the new options
   */
  public LoadOptions withDevice(Device device) {
    return new LoadOptions(using(device), settings, tokens);
  }

  /**
   * Chooses the device, which is opened when the model is loaded.
   *
   * @param uri such as {@code vulkan://0} or {@code cpu}
   * @return the new options
   */
  public LoadOptions withDevice(String uri) {
    requireNonNull(uri);
    return new LoadOptions(opening(() -> Device.open(uri)), settings, tokens);
  }

  /**
   * Chooses the precision.
   *
   * @param precision in place of {@link Precision#MODEL}
   * @return the new options
   */
  public LoadOptions withPrecision(Precision precision) {
    int number = precision.ordinal();
    return with(options -> Native.setPrecision(options, number));
  }

  /**
   * Fixes an open size.
   *
   * @param name the dimension's name
   * @param size its size in every call
   * @return the new options
   */
  public LoadOptions withDim(String name, long size) {
    byte[] text = encode(name);
    return with(options -> Native.setDim(options, text, size));
  }

  /**
   * Compiles and reserves memory at load for every size of a dimension up to this one.
   *
   * @param name the dimension's name
   * @param size the largest that is expected, though larger ones still work
   * @return the new options
   */
  public LoadOptions withMaxDim(String name, long size) {
    byte[] text = encode(name);
    return with(options -> Native.setMaxDim(options, text, size));
  }

  /**
   * Asks for an output. If any are asked for, the rest are dropped, with the work that only they
   * need.
   *
   * @param name the output's name
   * @return the new options
   */
  public LoadOptions withOutput(String name) {
    byte[] text = encode(name);
    return with(options -> Native.addOutput(options, text));
  }

  /**
   * Keeps an output on the device, as an input of the next call. Each name may hold one {@code *}.
   *
   * @param output the output's name
   * @param input the input's name, which is also the state's
   * @return the new options
   */
  public LoadOptions withState(String output, String input) {
    byte[] from = encode(output);
    byte[] to = encode(input);
    return with(options -> Native.addState(options, from, to));
  }

  /**
   * Lets a token stop the load. It has no hold on the model's later calls.
   *
   * @param token the token
   * @return the new options
   */
  public LoadOptions withCancellation(CancellationToken token) {
    return new LoadOptions(deviceSetting, settings, List.of(token));
  }

  private LoadOptions with(LongConsumer setting) {
    return new LoadOptions(
        deviceSetting, Stream.concat(settings.stream(), Stream.of(setting)).toList(), tokens);
  }

  private static LongConsumer using(Device device) {
    Handle handle = device.handle;
    return options -> handle.use(address -> Native.setDevice(options, address));
  }

  /**
   * Even the default device is opened here, since that is when the glue watches over the drivers.
   */
  private static LongConsumer opening(Supplier<Device> open) {
    return options -> {
      try (Device device = open.get()) {
        using(device).accept(options);
      }
    };
  }

  /** Runs {@code load}, which is given the address of these as a {@code pumice_options}. */
  Model applyTo(LongFunction<Model> load) {
    long options = Native.createOptions();
    try {
      deviceSetting.accept(options);
      settings.forEach(setting -> setting.accept(options));
      return CancellableCall.run(
          tokens,
          token -> {
            Native.setToken(options, token);
            return load.apply(options);
          });
    } finally {
      Native.releaseOptions(options);
    }
  }
}
