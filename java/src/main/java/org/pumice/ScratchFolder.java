package org.pumice;

import static java.nio.file.LinkOption.NOFOLLOW_LINKS;
import static java.nio.file.StandardOpenOption.CREATE_NEW;
import static java.nio.file.StandardOpenOption.WRITE;

import java.io.IOException;
import java.io.InputStream;
import java.nio.channels.FileChannel;
import java.nio.channels.OverlappingFileLockException;
import java.nio.file.DirectoryIteratorException;
import java.nio.file.DirectoryStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;

/**
 * A private temporary folder, for what must be a file while it is loaded.
 *
 * <p>Closing deletes it. But a process may be killed first, and Windows cannot delete a library
 * that is loaded. So each folder has a lock that its owner holds, and a new one deletes all whose
 * lock is free.
 */
final class ScratchFolder implements AutoCloseable {
  private static final String PREFIX = "pumice-java-";
  private static final String LOCK = "lock";

  /** Names this process, though a container may give the same number to one after another. */
  private static final String OWN_PREFIX =
      PREFIX
          + ProcessHandle.current().pid()
          + "-"
          + ProcessHandle.current().info().startInstant().orElse(Instant.EPOCH).toEpochMilli()
          + "-";

  private final Path folder;
  private final FileChannel lock;

  ScratchFolder() throws IOException {
    folder = Files.createTempDirectory(OWN_PREFIX).toAbsolutePath();
    lock = FileChannel.open(folder.resolve(LOCK), CREATE_NEW, WRITE);
    try {
      // Only tryLock works on a thread that is interrupted. Others hold this lock just for a look.
      while (lock.tryLock() == null) {
        Thread.yield();
      }
    } catch (IOException error) {
      // The file system has no locks. Then no one can take this folder for an abandoned one.
      return;
    }
    deleteAbandonedFolders();
  }

  Path write(String name, InputStream bytes) throws IOException {
    Path file = folder.resolve(name);
    Files.copy(bytes, file);
    return file;
  }

  @Override
  public void close() {
    try {
      lock.close();
      delete(folder);
    } catch (IOException error) {
      // What is still in use is left to a later process.
    }
  }

  private void deleteAbandonedFolders() {
    try {
      for (Path other : list(folder.getParent(), PREFIX + "*")) {
        // POSIX would free this process's locks as soon as it closed any channel to their files.
        if (!other.getFileName().toString().startsWith(OWN_PREFIX)) {
          deleteIfAbandoned(other);
        }
      }
    } catch (IOException error) {
      // The temporary folder may be one that cannot be listed.
    }
  }

  private void deleteIfAbandoned(Path other) {
    try {
      if (Files.isDirectory(other, NOFOLLOW_LINKS)
          && Files.getOwner(other, NOFOLLOW_LINKS).equals(Files.getOwner(folder))
          && isAbandoned(other)) {
        delete(other);
      }
    } catch (IOException | OverlappingFileLockException error) {
      // It is in use, or someone else is deleting it.
    }
  }

  private static boolean isAbandoned(Path folder) throws IOException {
    try (FileChannel lock = FileChannel.open(folder.resolve(LOCK), WRITE)) {
      // One that holds only its lock is new, and its owner is about to take that.
      return lock.tryLock() != null && list(folder, "*").size() > 1;
    }
  }

  /** The lock goes last, so that a folder that cannot be emptied is found again. */
  private static void delete(Path folder) throws IOException {
    for (Path file : list(folder, "*")) {
      if (!file.endsWith(LOCK)) {
        Files.deleteIfExists(file);
      }
    }
    Files.deleteIfExists(folder.resolve(LOCK));
    Files.deleteIfExists(folder);
  }

  private static List<Path> list(Path folder, String glob) throws IOException {
    List<Path> paths = new ArrayList<>();
    try (DirectoryStream<Path> entries = Files.newDirectoryStream(folder, glob)) {
      entries.forEach(paths::add);
    } catch (DirectoryIteratorException error) {
      throw error.getCause();
    }
    return paths;
  }
}
