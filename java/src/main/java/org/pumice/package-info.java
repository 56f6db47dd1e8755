/**
 * Runs ONNX, StableHLO and Pumice module files on any GPU, or on the CPU. Start at {@link
 * org.pumice.Model}.
 *
 * <p>A {@code Model}, a {@code Device} and a {@code DeviceArray} hold native memory until they are
 * closed, or else until they are collected. They may be closed in any order and from any thread,
 * and then throw {@link java.lang.IllegalStateException}. Any number of threads may use one at
 * once.
 *
 * <p>Failures are {@link org.pumice.PumiceException}s. Warnings go to the {@link
 * java.lang.System.Logger} named {@code org.pumice}.
 */
package org.pumice;
