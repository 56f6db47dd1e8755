package org.pumice;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.pumice.Checks.assertRefused;
import static org.pumice.Checks.eventually;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.function.Executable;

/** Objects that are closed in any order, while in use, or never. */
class LifetimeTest {
  /** An object, and a use of it that checks the result. */
  private record Held(AutoCloseable object, Executable use) {}

  private static List<Held> oneOfEach(String uri) {
    Device device = Device.open(uri);
    Model model = Models.load(Models.DOUBLE, LoadOptions.defaults().withDevice(device));
    Model copy = model.copy();
    Model function = model.function("main");
    DeviceArray x = device.upload(Tensor.of(new float[] {1, 2}, 2));
    DeviceArray y = model.start(Map.of("x", x)).get("y");
    return List.of(
        new Held(device, () -> assertTrue(device.info().uri().startsWith(uri))),
        new Held(model, () -> assertArrayEquals(new float[] {2}, Models.call(model, 1))),
        new Held(copy, () -> assertArrayEquals(new float[] {4}, Models.call(copy, 2))),
        new Held(function, () -> assertArrayEquals(new float[] {6}, Models.call(function, 3))),
        new Held(x, () -> assertArrayEquals(new float[] {1, 2}, x.toTensor().toFloatArray())),
        new Held(y, () -> assertArrayEquals(new float[] {2, 4}, y.toTensor().toFloatArray())));
  }

  @OnEachDevice
  void closingOneLeavesTheOthersWorking(String uri) throws Throwable {
    Random random = new Random(1);
    for (int order = 0; order < 30; order++) {
      List<Held> open = new ArrayList<>(oneOfEach(uri));
      while (!open.isEmpty()) {
        Held closed = open.remove(random.nextInt(open.size()));
        closed.object().close();
        closed.object().close();
        assertRefused(IllegalStateException.class, "closed", closed.use());
        for (Held held : open) {
          held.use().execute();
        }
      }
    }
  }

  @OnEachDevice
  void usesThatRaceWithClosingAreRightOrThrow(String uri) throws Exception {
    for (int round = 0; round < 20; round++) {
      List<Held> all = oneOfEach(uri);
      ThreadsTest.onManyThreads(
          () -> {
            Random random = new Random();
            for (int step = 0; step < 50; step++) {
              Held held = all.get(random.nextInt(all.size()));
              try {
                (random.nextInt(25) == 0 ? (Executable) held.object()::close : held.use())
                    .execute();
              } catch (IllegalStateException closed) {
                assertTrue(closed.getMessage().contains("closed"));
              } catch (Throwable other) {
                throw new AssertionError(other);
              }
            }
            return null;
          });
      for (Held held : all) {
        held.object().close();
      }
    }
  }

  @Test
  void closedArgumentsThrow() {
    Device device = Device.open("cpu");
    DeviceArray array = device.upload(Tensor.of(new float[] {1, 2}, 2));
    array.close();
    device.close();
    try (Model model = Models.loadSum("cpu")) {
      assertRefused(IllegalStateException.class, "array", () -> model.run(Map.of("x", array)));
      assertRefused(IllegalStateException.class, "array", () -> model.setState("before", array));
    }
    LoadOptions options = LoadOptions.defaults().withDevice(device);
    assertRefused(IllegalStateException.class, "device", () -> Models.load(Models.DOUBLE, options));
  }

  @OnEachDevice
  void theCollectorFreesWhatIsNeverClosed(String uri) throws InterruptedException {
    long bytes = 4 << 20;
    try (Device device = Device.open(uri)) {
      List<Object> kept = new ArrayList<>();
      for (int i = 0; i < 8; i++) {
        kept.add(oneOfEach(uri));
        kept.add(device.upload(Tensor.allocate(DataType.U8, bytes)));
      }
      assertTrue(device.memoryStats().liveBytes() >= 8 * bytes);
      kept.clear();
      eventually(
          () -> {
            System.gc();
            device.trim();
            return device.memoryStats().liveBuffers() == 0;
          });
    }
  }

  @OnEachDevice
  void theCollectorSparesWhatIsInUse(String uri) throws InterruptedException {
    Thread collector =
        new Thread(
            () -> {
              while (!Thread.interrupted()) {
                System.gc();
                LockSupport.parkNanos(5_000_000);
              }
            });
    collector.start();
    try (Model model = Models.load(Models.DOUBLE, uri)) {
      for (int i = 0; i < 300; i++) {
        Value doubled = model.copy().start(Models.input(i)).get("y");
        assertEquals(4 * i, model.copy().run(Map.of("x", doubled)).get("y").toFloatArray()[0]);
      }
    } finally {
      collector.interrupt();
      collector.join();
    }
  }
}
