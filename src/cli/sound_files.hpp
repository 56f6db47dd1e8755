// Decoding WAV files, and the other sound files that people have.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace pumice::cli {

struct Sound {
  std::string format;  ///< "WAV"
  int rate = 0;
  int channels = 1;
  std::vector<float> samples;  ///< By time and channel. Full scale is from -1 to 1.

  int64_t length() const { return std::ssize(samples) / channels; }
};

/// Whether the bytes start as a sound file does, even of a format that `decode_sound` refuses by its name.
bool is_sound(std::span<const std::byte> bytes);

/// Throws InputError for a file that is damaged, cut short, empty or too long.
Sound decode_sound(std::span<const std::byte> bytes);

/// The most samples that a sound may have, over all its channels.
inline constexpr int64_t kMaxSamples = int64_t{1} << 30;

}  // namespace pumice::cli
