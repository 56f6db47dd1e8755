package org.pumice;

import java.util.concurrent.CountDownLatch;

/** Ends its JVM while other threads load, run, close and drop things on a device. */
final class ExitingProgram {
  enum Ending {
    RETURN(0),
    EXIT(3),
    HALT(4),
    EXIT_ON_OTHER_THREAD(5),
    RUN_IN_SHUTDOWN_HOOK(6);

    final int status;

    Ending(int status) {
      this.status = status;
    }
  }

  private ExitingProgram() {}

  /** Takes the device, the ending, and how many milliseconds the other threads get. */
  public static void main(String[] arguments) throws InterruptedException {
    String uri = arguments[0];
    Model loop = Models.load(Models.LOOP, uri);
    Model doubler = Models.load(Models.DOUBLE, uri);
    CountDownLatch started = new CountDownLatch(4);
    repeat(started, () -> loop.run(Models.turns(Integer.MAX_VALUE)));
    repeat(started, () -> doubler.start(Models.input(new float[1 << 16])).get("y").close());
    repeat(started, () -> Models.call(Models.loadSum(uri), 1, 2));
    repeat(
        started,
        () -> {
          doubler.copy().start(Models.input(1, 2, 3));
          System.gc();
        });
    started.await();
    Thread.sleep(Long.parseLong(arguments[2]));
    doubler.start(Models.input(new float[1 << 20]));

    Ending ending = Ending.valueOf(arguments[1]);
    Runtime runtime = Runtime.getRuntime();
    Runnable report = () -> System.out.println(Models.call(doubler, 21)[0]);
    if (ending == Ending.RUN_IN_SHUTDOWN_HOOK) {
      runtime.addShutdownHook(new Thread(report));
    } else {
      report.run();
    }
    switch (ending) {
      case RETURN -> {}
      case HALT -> runtime.halt(ending.status);
      case EXIT_ON_OTHER_THREAD -> new Thread(() -> System.exit(ending.status)).start();
      default -> System.exit(ending.status);
    }
  }

  private static void repeat(CountDownLatch started, Runnable work) {
    Thread thread =
        new Thread(
            () -> {
              started.countDown();
              while (true) {
                work.run();
              }
            });
    thread.setDaemon(true);
    thread.start();
  }
}
