// An image as a model's input: turned upright, resized, scaled and laid out.
#pragma once

#include "cli/image_files.hpp"
#include "cli/media.hpp"

namespace pumice::cli {

/// Throws InputError if the input does not take an image, or leaves open how.
PreparedInput prepare_image(const Image& image, const TensorInfo& input, const MediaOptions& options);

}  // namespace pumice::cli
