// A sound as a model's input: mixed, resampled, scaled and laid out.
#pragma once

#include "cli/media.hpp"
#include "cli/sound_files.hpp"

namespace pumice::cli {

/// Throws InputError if the input does not take a waveform, or not one so long.
PreparedInput prepare_sound(Sound sound, const TensorInfo& input, const MediaOptions& options);

}  // namespace pumice::cli
