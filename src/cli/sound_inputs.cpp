// A sound as a model's input: mixed, resampled, scaled and laid out.
#include "cli/sound_inputs.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/check.hpp"

namespace pumice::cli {
namespace {

constexpr int64_t kMaxChannelsGuessed = 2;

// Time is the last axis that is too long for channels. An earlier one that is fixed and long marks a spectrogram.
std::string guess_layout(const TensorInfo& input) {
  const std::vector<Dimension> shape = input.shape.value_or(std::vector<Dimension>());
  std::string letters(shape.size(), 'N');
  bool fits = true;
  for (size_t axis = shape.size(); axis-- > 0;) {
    const std::optional<int64_t> size = fixed_size(shape[axis]);
    if (size == 1) continue;
    const char letter = size == kMaxChannelsGuessed ? 'C' : 'T';
    const bool is_taken = letters.find(letter) != std::string::npos;
    if (!is_taken) letters[axis] = letter;
    fits = fits && (!is_taken || !size);
  }
  require<InputError>(fits && letters.find('T') != std::string::npos,
                      "the model takes {}, which does not look like a waveform; if it is one, say how with --layout, "
                      "such as NCT. The command computes no spectrogram",
                      describe_type(input));
  return letters;
}

/// Each of the new channels gets the mean of the old.
void mix(Sound& sound, int channels) {
  std::vector<float> mixed;
  mixed.reserve(sound.length() * channels);
  for (auto frame = sound.samples.begin(); frame != sound.samples.end(); frame += sound.channels)
    mixed.insert(mixed.end(), channels, std::accumulate(frame, frame + sound.channels, 0.0f) / sound.channels);
  sound.samples = std::move(mixed);
  sound.channels = channels;
}

// A polyphase filter: a sinc under a Blackman window, which keeps what lies below the Nyquist frequency of both rates.
void resample(Sound& sound, int rate) {
  constexpr double kZeroCrossings = 32;  // to each side
  constexpr double kBandwidth = 0.92;    // so that the filter has fallen off by that frequency
  constexpr double kPi = std::numbers::pi;
  const int64_t phases = rate / std::gcd(rate, sound.rate);
  const int64_t stride = sound.rate / std::gcd(rate, sound.rate);
  const int64_t old_length = sound.length();
  const int64_t length = (old_length * phases + stride - 1) / stride;
  require<InputError>(length <= kMaxSamples / sound.channels, "at {} Hz the sound has over {} samples", rate,
                      kMaxSamples);
  const double cutoff = kBandwidth * std::min(1.0, static_cast<double>(phases) / static_cast<double>(stride));
  const int64_t reach = std::min(static_cast<int64_t>(kZeroCrossings / cutoff) + 1, old_length);

  std::vector<float> samples(length * sound.channels);
  std::vector<double> weights(2 * reach + 1);
  for (int64_t phase = 0; phase < std::min(phases, length); ++phase) {
    const double fraction = static_cast<double>(phase * stride % phases) / static_cast<double>(phases);
    for (int64_t tap = -reach; tap <= reach; ++tap) {
      const double angle = kPi * cutoff * (static_cast<double>(tap) - fraction);
      const double turn = std::clamp(angle / kZeroCrossings, -kPi, kPi);
      const double window = 0.42 + 0.5 * std::cos(turn) + 0.08 * std::cos(2 * turn);
      weights[reach + tap] = cutoff * window * (angle == 0 ? 1 : std::sin(angle) / angle);
    }
    for (int64_t time = phase; time < length; time += phases) {
      const int64_t center = time * stride / phases;
      const int64_t last = std::min(center + reach, old_length - 1);
      for (int channel = 0; channel < sound.channels; ++channel) {
        double sum = 0;
        for (int64_t old = std::max<int64_t>(center - reach, 0); old <= last; ++old)
          sum += weights[reach + old - center] * sound.samples[old * sound.channels + channel];
        samples[time * sound.channels + channel] = static_cast<float>(sum);
      }
    }
  }
  sound.samples = std::move(samples);
  sound.rate = rate;
}

void scale(Sound& sound, Range range, DType dtype) {
  const double middle = (range.low + range.high) / 2;
  // Full scale is one more than the highest integer, and resampling may overshoot it.
  const double lowest = is_integer(dtype) ? Scalar::lowest(dtype).real() : -HUGE_VAL;
  const double highest = is_integer(dtype) ? Scalar::highest(dtype).real() : HUGE_VAL;
  for (float& sample : sound.samples)
    sample = static_cast<float>(std::clamp(middle + sample * (range.high - middle), lowest, highest));
}

}  // namespace

PreparedInput prepare_sound(Sound sound, const TensorInfo& input, const MediaOptions& options) {
  require<InputError>(is_float(input.dtype) || input.dtype == DType::kI16 || options.scale,
                      "the model takes {}, but a sound gives floats or i16; if it takes samples, give --scale",
                      describe_type(input));
  const Layout layout(options.layout.empty() ? guess_layout(input) : options.layout, input, "T");
  std::string source = fmt::format("{:.3g} s of {} sound at {} Hz", static_cast<double>(sound.length()) / sound.rate,
                                   sound.format, sound.rate);

  if (const int64_t channels = layout.size('C').value_or(sound.channels); channels != sound.channels) {
    require<InputError>(channels == 1 || (sound.channels == 1 && channels <= kMaxSamples / sound.length()),
                        "the sound has {} channels, but the model takes {}", sound.channels, channels);
    source += channels == 1 ? fmt::format(", its {} channels averaged", sound.channels)
                            : fmt::format(", copied to {} channels", channels);
    mix(sound, static_cast<int>(channels));
  }
  if (options.rate && options.rate != sound.rate) {
    source += fmt::format(", resampled to {} Hz", *options.rate);
    resample(sound, *options.rate);
  }
  if (const int64_t length = layout.size('T').value_or(sound.length()); length != sound.length()) {
    require<InputError>(
        length > sound.length() || options.fit == "crop",
        "the sound has {} samples at {} Hz, but the model takes {}; --rate resamples it, and --fit crop "
        "keeps its start",
        sound.length(), sound.rate, describe_type(input));
    require<InputError>(length <= kMaxSamples / sound.channels, "the model takes over {} samples", kMaxSamples);
    source += fmt::format(", {} to {} samples", length > sound.length() ? "padded with silence" : "cut", length);
    sound.samples.resize(length * sound.channels);
  }
  const Range range = options.scale.value_or(input.dtype == DType::kI16 ? Range{-32768, 32768} : Range{-1, 1});
  scale(sound, range, input.dtype);
  return {layout.arrange(sound.samples, "TC", {sound.length(), sound.channels}), source,
          fmt::format("--layout {} --rate {} --scale {}..{}{}", layout.letters(), sound.rate, range.low, range.high,
                      options.fit == "crop" ? " --fit crop" : "")};
}

}  // namespace pumice::cli
