package org.pumice;

import static org.pumice.NativeText.encode;
import static org.pumice.NativeText.quote;

import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.pumice.Handle.Lease;

/**
 * A model that is loaded on a device.
 *
 * <pre>{@code
 * try (var model = Model.load(Path.of("m.pumice"))) {
 *   Tensor x = Tensor.of(pixels, 1, 3, 224, 224);
 *   float[] scores = model.run(Map.of("x", x)).get("y").toFloatArray();
 * }
 * }</pre>
 *
 * <p>Any number of threads may call it. If it has state, the calls take turns.
 */
public final class Model implements AutoCloseable {
  /** Where {@code pumice compile --emit jar} puts a model. */
  static final String BUNDLED = "org/pumice/models/";

  private final Handle handle;
  private final List<TensorInfo> outputs;

  /** Stops the runs that are under way when the model is closed. */
  private final CancellationToken closing = new CancellationToken();

  private Model(long address) {
    handle = new Handle("model", address, Native::releaseModel);
    outputs = List.of(handle.get(Native::outputs));
  }

  /**
   * Loads a file on the default device.
   *
   * @param path a module file, an ONNX file or StableHLO text
   * @return the model
   */
  public static Model load(Path path) {
    return load(path, LoadOptions.defaults());
  }

  /**
   * Loads a file.
   *
   * @param path a module file, an ONNX file or StableHLO text
   * @param options the device, among others
   * @return the model
   * @throws ModelException if the file cannot be read, or is not valid
   * @throws UnsupportedException if it needs something that Pumice or the device does not have
   */
  public static Model load(Path path, LoadOptions options) {
    byte[] name = encode(path);
    return options.applyTo(address -> new Model(Native.loadFile(name, address)));
  }

  /**
   * Loads a model from memory.
   *
   * @param bytes a buffer whose remaining bytes are a model's file, and may be reused afterwards
   * @param options the device, among others
   * @return the model
   */
  public static Model load(ByteBuffer bytes, LoadOptions options) {
    ByteBuffer direct =
        bytes.isDirect()
            ? bytes.slice()
            : ByteBuffer.allocateDirect(bytes.remaining()).put(bytes.slice());
    return options.applyTo(address -> new Model(Native.loadBytes(direct, address)));
  }

  /**
   * Loads a model of any size from a stream, such as a resource. It passes through a temporary
   * file.
   *
   * @param stream a model's file, which is read to its end and left open
   * @param options the device, among others
   * @return the model
   */
  public static Model load(InputStream stream, LoadOptions options) {
    try (ScratchFolder folder = new ScratchFolder()) {
      return load(folder.write("model", stream), options);
    } catch (IOException error) {
      throw new ModelException("the model cannot be copied into java.io.tmpdir", error);
    }
  }

  /**
   * Loads the model of a jar that {@code pumice compile --emit jar} made, on the default device.
   *
   * @param name the model's name, which by default is the jar's without ".jar"
   * @return the model
   */
  public static Model loadBundled(String name) {
    return loadBundled(name, LoadOptions.defaults());
  }

  /**
   * Loads the model of a jar that {@code pumice compile --emit jar} made.
   *
   * @param name the model's name, which by default is the jar's without ".jar"
   * @param options the device, among others
   * @return the model
   * @throws ModelException if no jar on the class path holds it
   */
  public static Model loadBundled(String name, LoadOptions options) {
    String resource = BUNDLED + name + ".pumice";
    try (InputStream stream = Model.class.getClassLoader().getResourceAsStream(resource)) {
      if (stream == null) {
        throw new ModelException("no jar on the class path holds a model named " + quote(name));
      }
      return load(stream, options);
    } catch (IOException error) {
      throw new ModelException("the model " + quote(name) + " cannot be read", error);
    }
  }

  /** {@return what a call takes} */
  public List<TensorInfo> inputs() {
    return List.of(handle.get(Native::inputs));
  }

  /** {@return what a call gives} */
  public List<TensorInfo> outputs() {
    return handle.get(model -> outputs);
  }

  /** {@return what stays on the device from one call to the next} */
  public List<TensorInfo> states() {
    return List.of(handle.get(Native::states));
  }

  /** {@return the names of the model's functions} */
  public List<String> functions() {
    return Arrays.stream(handle.get(Native::functions)).map(NativeText::decode).toList();
  }

  /**
   * Chooses one of the model's functions.
   *
   * @param name one of {@link #functions}
   * @return a model that calls it and shares this one's state, and that is closed on its own
   */
  public Model function(String name) {
    return handle.get(model -> new Model(Native.functionOf(model, encode(name))));
  }

  /** {@return a model that shares this one's weights and kernels, and has a copy of its state} */
  public Model copy() {
    return handle.get(model -> new Model(Native.cloneModel(model)));
  }

  /** {@return the model's device, which is closed on its own} */
  public Device device() {
    return handle.get(model -> new Device(Native.deviceOf(model)));
  }

  /**
   * Runs the model and waits.
   *
   * @param inputs by name, each of the type that the model declares
   * @return new tensors by name, in the order of {@link #outputs}
   * @throws InputException if an input's name, type or shape is wrong
   * @throws CancelledException if the thread is interrupted
   */
  public Map<String, Tensor> run(Map<String, ? extends Value> inputs) {
    return run(inputs, List.of(closing));
  }

  /**
   * Runs the model and waits, unless a token stops it.
   *
   * @param inputs by name, each of the type that the model declares
   * @param token what may stop the run
   * @return new tensors by name, in the order of {@link #outputs}
   * @throws InputException if an input's name, type or shape is wrong
   * @throws CancelledException if the token is cancelled, or the thread is interrupted
   */
  public Map<String, Tensor> run(Map<String, ? extends Value> inputs, CancellationToken token) {
    return run(inputs, List.of(closing, token));
  }

  private Map<String, Tensor> run(
      Map<String, ? extends Value> inputs, List<CancellationToken> tokens) {
    Map<String, DeviceArray> arrays;
    try (Lease lease = new Lease()) {
      long model = lease.addressOf(handle);
      Native.Input[] values = marshal(inputs, lease);
      arrays = byName(CancellableCall.run(tokens, token -> Native.run(model, values, token)));
    } catch (CancelledException error) {
      throw closing.isCancelled()
          ? new IllegalStateException("the model was closed during the call")
          : error;
    }
    try {
      Map<String, Tensor> tensors = new LinkedHashMap<>();
      arrays.forEach((name, array) -> tensors.put(name, array.toTensor()));
      return Collections.unmodifiableMap(tensors);
    } finally {
      arrays.values().forEach(DeviceArray::close);
    }
  }

  /**
   * Starts the model and does not wait. The outputs stay on the device, and can feed another call.
   *
   * @param inputs by name, which may be changed or closed once this returns
   * @return arrays by name, in the order of {@link #outputs}, for the caller to close
   * @throws InputException if an input's name, type or shape is wrong
   */
  public Map<String, DeviceArray> start(Map<String, ? extends Value> inputs) {
    try (Lease lease = new Lease()) {
      return byName(Native.start(lease.addressOf(handle), marshal(inputs, lease)));
    }
  }

  /**
   * Takes a snapshot of a state, which later calls do not change.
   *
   * @param name one of {@link #states}
   * @return the snapshot, for the caller to close
   */
  public DeviceArray state(String name) {
    return handle.get(model -> new DeviceArray(Native.getState(model, encode(name))));
  }

  /**
   * Replaces a state.
   *
   * @param name one of {@link #states}
   * @param value what the next call starts from
   */
  public void setState(String name, Value value) {
    try (Lease lease = new Lease()) {
      Native.setState(lease.addressOf(handle), marshal(name, value, lease));
    }
  }

  /** Makes all state as it was at first. That also mends what a failed call has left. */
  public void resetState() {
    handle.use(model -> Native.resetState(model, null));
  }

  /**
   * Makes one state as it was at first.
   *
   * @param name one of {@link #states}
   */
  public void resetState(String name) {
    handle.use(model -> Native.resetState(model, encode(name)));
  }

  /**
   * Writes a module file, which has the model's variables as they are now.
   *
   * @param path a file that is replaced only once the new one is whole
   */
  public void save(Path path) {
    handle.use(model -> Native.save(model, encode(path), false));
  }

  /**
   * Writes a module file that has all of the current state too, such as a cache.
   *
   * @param path a file that is replaced only once the new one is whole
   */
  public void saveWithState(Path path) {
    handle.use(model -> Native.save(model, encode(path), true));
  }

  /**
   * Closes the model, and does not wait. A {@link #run} on another thread is stopped, and throws
   * {@link IllegalStateException}. Arrays, copies and functions that came from the model go on
   * working.
   */
  @Override
  public void close() {
    handle.close();
    closing.cancel();
  }

  private static Native.Input[] marshal(Map<String, ? extends Value> inputs, Lease lease) {
    return inputs.entrySet().stream()
        .map(input -> marshal(input.getKey(), input.getValue(), lease))
        .toArray(Native.Input[]::new);
  }

  private static Native.Input marshal(String name, Value value, Lease lease) {
    if (value instanceof DeviceArray array) {
      return new Native.Input(encode(name), 0, null, null, lease.addressOf(array.handle));
    }
    return ((Tensor) value).asInput(encode(name));
  }

  private Map<String, DeviceArray> byName(long[] arrays) {
    Map<String, DeviceArray> named = new LinkedHashMap<>();
    for (int i = 0; i < arrays.length; i++) {
      named.put(outputs.get(i).name(), new DeviceArray(arrays[i]));
    }
    return Collections.unmodifiableMap(named);
  }
}
