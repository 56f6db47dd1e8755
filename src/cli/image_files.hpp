// Decoding JPEG and PNG files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace pumice::cli {

struct Image {
  std::string_view format;  ///< "JPEG"
  int64_t width = 0;
  int64_t height = 0;
  int channels = 3;      ///< Grey, grey and alpha, RGB, or RGB and alpha.
  int sample_bytes = 1;  ///< Or 2, with the high byte first.
  int orientation = 1;   ///< As EXIF numbers them. The sizes and the samples are as stored, and not yet turned.
  std::unique_ptr<uint8_t[]> samples;
};

/// Whether the bytes start as an image does, even of a format that `decode_image` refuses by its name.
bool is_image(std::span<const std::byte> bytes);

/// Throws InputError for a file that is damaged, cut short or too large.
Image decode_image(std::span<const std::byte> bytes);

}  // namespace pumice::cli
