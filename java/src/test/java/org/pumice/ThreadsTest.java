package org.pumice;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.pumice.Checks.assertRefused;
import static org.pumice.Checks.eventually;

import java.io.ByteArrayInputStream;
import java.io.InputStream;
import java.util.Collections;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;

/** Calls from many threads, and calls that another thread stops. */
class ThreadsTest {
  private static final int THREADS = 8;
  private static final int CALLS = 100;

  static void onManyThreads(Callable<?> work) throws InterruptedException, ExecutionException {
    ExecutorService pool = Executors.newFixedThreadPool(THREADS);
    try {
      for (Future<Object> result :
          pool.invokeAll(Collections.<Callable<Object>>nCopies(THREADS, work::call))) {
        result.get();
      }
    } finally {
      pool.shutdown();
    }
  }

  @OnEachDevice
  void eachThreadGetsItsOwnResultsAndErrors(String uri) throws Exception {
    try (Model model = Models.load(Models.DOUBLE, uri)) {
      onManyThreads(
          () -> {
            for (int i = 0; i < CALLS; i++) {
              float own = Thread.currentThread().getId() * CALLS + i;
              assertArrayEquals(new float[] {2 * own, -2 * own}, Models.call(model, own, -own));
              assertRefused(InputException.class, "f" + own, () -> model.function("f" + own));
            }
            return null;
          });
    }
  }

  @OnEachDevice
  void callsOnStateTakeTurns(String uri) throws Exception {
    try (Model model = Models.loadSum(uri)) {
      onManyThreads(
          () -> IntStream.range(0, CALLS).mapToObj(i -> Models.call(model, 1, 2)).toList());
      assertArrayEquals(
          new float[] {THREADS * CALLS, 2 * THREADS * CALLS}, Models.call(model, 0, 0));
    }
  }

  /** A run of 2^31 turns, which no test outlasts. */
  private record EndlessRun(Thread thread, FutureTask<?> task) {
    static EndlessRun start(Model model, CancellationToken token) throws InterruptedException {
      model.run(Models.turns(1));
      FutureTask<?> task =
          new FutureTask<>(() -> model.run(Models.turns(Integer.MAX_VALUE), token));
      Thread thread = new Thread(task);
      thread.setDaemon(true);
      thread.start();
      eventually(() -> Stream.of(thread.getStackTrace()).anyMatch(EndlessRun::isNativeRun));
      return new EndlessRun(thread, task);
    }

    private static boolean isNativeRun(StackTraceElement frame) {
      return frame.isNativeMethod() && frame.getMethodName().equals("run");
    }

    Throwable failure() {
      return assertThrows(ExecutionException.class, task::get).getCause();
    }
  }

  @OnEachDevice
  void tokensStopRunsNowAndLater(String uri) throws InterruptedException {
    CancellationToken token = new CancellationToken();
    try (Model model = Models.load(Models.LOOP, Models.on(uri).withCancellation(token))) {
      EndlessRun run = EndlessRun.start(model, token);
      assertFalse(token.isCancelled());
      token.cancel();
      assertInstanceOf(CancelledException.class, run.failure());
      assertThrows(CancelledException.class, () -> model.run(Models.turns(1), token));
      assertThrows(
          CancelledException.class,
          () -> Models.load(Models.LOOP, Models.on(uri).withCancellation(token)));
      assertEquals(1f / 64, model.run(Models.turns(2)).get("y").toFloatArray()[0]);
    }
  }

  @Test
  void theTokenOfTheLoadHasNoHoldOnLaterCompiling() {
    CancellationToken token = new CancellationToken();
    try (Model model = Models.load(Models.DOUBLE, Models.on("cpu").withCancellation(token))) {
      token.cancel();
      assertArrayEquals(new float[] {2, 4, 6}, Models.call(model, 1, 2, 3));
    }
  }

  @OnEachDevice
  void interruptsStopRunsAndStaySet(String uri) throws InterruptedException {
    try (Model model = Models.load(Models.LOOP, uri)) {
      EndlessRun run = EndlessRun.start(model, new CancellationToken());
      run.thread().interrupt();
      assertInstanceOf(CancelledException.class, run.failure());

      Thread.currentThread().interrupt();
      assertThrows(CancelledException.class, () -> model.run(Models.turns(1)));
      InputStream stream = new ByteArrayInputStream(Models.LOOP.getBytes(UTF_8));
      assertThrows(CancelledException.class, () -> Model.load(stream, Models.on(uri)));
      assertTrue(Thread.interrupted());
      assertEquals(1f / 64, model.run(Models.turns(2)).get("y").toFloatArray()[0]);
    }
  }

  @OnEachDevice
  void closingStopsRuns(String uri) throws InterruptedException {
    Model model = Models.load(Models.LOOP, uri);
    EndlessRun run = EndlessRun.start(model, new CancellationToken());
    model.close();
    assertInstanceOf(IllegalStateException.class, run.failure());
  }
}
