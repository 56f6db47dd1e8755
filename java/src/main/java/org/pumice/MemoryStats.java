package org.pumice;

/**
 * How much of a device's memory Pumice uses.
 *
 * @param liveBuffers the number of buffers that are in use
 * @param liveBytes their total size
 * @param peakBytes the most that this has been
 * @param reservedBytes what has been taken from the driver
 * @param budgetBytes the most that may be taken
 */
public record MemoryStats(
    long liveBuffers, long liveBytes, long peakBytes, long reservedBytes, long budgetBytes) {}
