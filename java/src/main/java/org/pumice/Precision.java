package org.pumice;

/** How a model's floats are stored and multiplied. */
public enum Precision {
  // The ordinals are the numbers of the C interface.

  /** The model's own types. */
  MODEL,
  /** Permits 16-bit storage where the device gains from it. */
  F16,
  /** Widens a 16-bit model. */
  F32,
  /** Permits bf16 products on a processor that has instructions for them. */
  BF16
}
