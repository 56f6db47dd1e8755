package org.pumice;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.pumice.Checks.assertRefused;

import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.FileSystem;
import java.nio.file.FileSystems;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.pumice.TensorInfo.Dimension;

class ModelTest {
  @TempDir Path folder;

  @Test
  void theLibraryHasTheVersionOfTheJar() {
    assertEquals(System.getProperty("pumice.version"), Pumice.version());
  }

  @OnEachDevice
  void digitsAreRead(String uri) {
    try (Model model = Model.load(Checks.DIGITS, Models.on(uri));
        Device device = model.device();
        Device chosen = Device.open(uri)) {
      assertEquals(chosen.info(), device.info());
      assertTrue(Device.list().contains(device.info()));
      List<Dimension> axes =
          List.of(new Dimension(-1, "batch"), new Dimension(8, ""), new Dimension(8, ""));
      assertEquals(
          List.of(new TensorInfo("images", DataType.F32, Optional.of(axes))), model.inputs());
      assertEquals("[digit: i64[batch], probabilities: f32[batch,10]]", model.outputs().toString());

      Map<String, Tensor> outputs = model.run(Map.of("images", NumpyFiles.read(Checks.SEVEN)));
      assertEquals(List.of("digit", "probabilities"), List.copyOf(outputs.keySet()));
      assertArrayEquals(new long[] {7}, outputs.get("digit").toLongArray());
      assertEquals(0.953, outputs.get("probabilities").toFloatArray()[7], 1e-3);
    }
  }

  @OnEachDevice
  void emptyAndUnalignedTensorsRun(String uri) {
    ByteBuffer buffer = ByteBuffer.allocateDirect(9).order(ByteOrder.nativeOrder());
    Tensor unaligned =
        Tensor.wrap(buffer.putFloat(1, 3).putFloat(5, 4).position(1), DataType.F32, 2);
    try (Model model = Models.load(Models.DOUBLE, uri)) {
      assertArrayEquals(new float[0], Models.call(model));
      assertArrayEquals(
          new float[] {6, 8}, model.run(Map.of("x", unaligned)).get("y").toFloatArray());
    }
  }

  @OnEachDevice
  void arraysStayOnTheDeviceBetweenCalls(String uri) {
    try (Device device = Device.open(uri);
        Model model = Models.load(Models.DOUBLE, LoadOptions.defaults().withDevice(device));
        DeviceArray x = device.upload(Tensor.of(new float[] {1, 2, 3}, 3));
        DeviceArray y = model.start(Map.of("x", x)).get("y")) {
      y.await();
      assertArrayEquals(new long[] {3}, y.shape());
      assertArrayEquals(new float[] {2, 4, 6}, y.toTensor().toFloatArray());
      assertArrayEquals(new float[] {4, 8, 12}, model.run(Map.of("x", y)).get("y").toFloatArray());
    }
  }

  @Test
  void optionsReachTheLibrary() {
    LoadOptions cpu = Models.on("cpu");
    LoadOptions options =
        cpu.withDim("batch", 2).withOutput("probabilities").withPrecision(Precision.F32);
    try (Model narrowed = Model.load(Checks.DIGITS, options);
        Model whole = Model.load(Checks.DIGITS, cpu)) {
      assertEquals("[probabilities: f32[2,10]]", narrowed.outputs().toString());
      assertEquals(2, whole.outputs().size());
    }
    assertRefused(
        InputException.class,
        "length",
        () -> Model.load(Checks.DIGITS, cpu.withMaxDim("length", 4)));
  }

  @OnEachDevice
  void stateIsKeptCopiedSetAndReset(String uri) {
    try (Model model = Models.loadSum(uri)) {
      assertEquals("[before: f32[2]]", model.states().toString());
      Models.call(model, 1, 2);
      try (Model copy = model.copy();
          DeviceArray snapshot = model.state("before")) {
        assertArrayEquals(new float[] {11, 22}, Models.call(model, 10, 20));
        assertArrayEquals(new float[] {2, 3}, Models.call(copy, 1, 1));
        model.setState("before", snapshot);
      }
      assertArrayEquals(new float[] {1, 2}, Models.call(model, 0, 0));
      model.resetState("before");
      assertArrayEquals(new float[] {0, 0}, Models.call(model, 0, 0));
      model.setState("before", Tensor.of(new float[] {5, 6}, 2));
      assertArrayEquals(new float[] {5, 6}, Models.call(model, 0, 0));
      model.resetState();
      assertArrayEquals(new float[] {0, 0}, Models.call(model, 0, 0));
    }
  }

  @OnEachDevice
  void savedModelsLoadWithOrWithoutTheirState(String uri) throws IOException {
    Path fresh = folder.resolve("un modèle + 100% 😀.pumice");
    Path used = folder.resolve("used.pumice");
    try (Model model = Models.loadSum(uri)) {
      Models.call(model, 1, 2);
      model.save(fresh);
      model.saveWithState(used);
    }
    assertTrue(Files.exists(fresh));
    try (Model first = Model.load(fresh, Models.on(uri));
        InputStream stream = Files.newInputStream(used);
        Model second = Model.load(stream, Models.on(uri))) {
      assertArrayEquals(new float[] {1, 1}, Models.call(first, 1, 1));
      assertArrayEquals(new float[] {2, 3}, Models.call(second, 1, 1));
    }
  }

  @OnEachDevice
  void functionsAreChosenByName(String uri) {
    String negate = Models.DOUBLE.replace("@main", "@negate").replace("add %x, %x", "negate %x");
    try (Model model = Models.load("module {\n" + Models.DOUBLE + negate + "}", uri);
        Model function = model.function("negate")) {
      assertEquals(List.of("main", "negate"), model.functions());
      assertArrayEquals(new float[] {-3}, Models.call(function, 3));
      assertRefused(InputException.class, "other", () -> model.function("other"));
    }
  }

  @Test
  void namesAreRealUnicode() {
    String name = "é😀";
    String text = Models.DOUBLE.replace("xf32>) ->", "xf32> {pumice.name = \"" + name + "\"}) ->");
    Tensor x = Tensor.of(new float[] {1}, 1);
    try (Model model = Models.load(text, "cpu")) {
      assertEquals(name, model.inputs().get(0).name());
      assertArrayEquals(new float[] {2}, model.run(Map.of(name, x)).get("y").toFloatArray());
      assertRefused(InputException.class, "ü😀", () -> model.run(Map.of("ü😀", x)));
      assertRefused(InputException.class, "NUL", () -> model.run(Map.of(name + "\0more", x)));
      assertRefused(
          InputException.class, "surrogate", () -> model.run(Map.of(name.substring(0, 2), x)));
    }
  }

  @Test
  void eachKindOfErrorHasItsException() throws IOException {
    assertRefused(
        ModelException.class, "absent.onnx", () -> Model.load(folder.resolve("absent.onnx")));
    assertThrows(ModelException.class, () -> Models.load("", "cpu"));
    assertRefused(ModelException.class, "absent", () -> Model.loadBundled("absent"));
    String custom =
        Models.DOUBLE.replace("add %x, %x :", "custom_call @mine(%x) : (tensor<?xf32>) ->");
    assertRefused(
        UnsupportedException.class, "mine", () -> Models.load(custom.replace('?', '2'), "cpu"));
    DeviceException missing = assertThrows(DeviceException.class, () -> Device.open("vulkan://99"));
    assertEquals(DeviceException.Reason.MISSING, missing.reason());
    try (Model model = Models.load(Models.DOUBLE, "cpu");
        FileSystem archive =
            FileSystems.newFileSystem(folder.resolve("a.zip"), Map.of("create", "true"))) {
      assertRefused(InputException.class, "\"x\"", () -> model.run(Map.of()));
      assertRefused(
          PumiceException.class, "nowhere", () -> model.save(folder.resolve("nowhere/m.pumice")));
      assertRefused(
          InputException.class, "file system", () -> model.save(archive.getPath("m.pumice")));
      assertThrows(
          NullPointerException.class, () -> model.run(Collections.singletonMap("x", null)));
      assertThrows(NullPointerException.class, () -> model.resetState(null));
    }
  }
}
