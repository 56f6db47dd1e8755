// An image as a model's input: turned upright, resized, scaled and laid out.
#include "cli/image_inputs.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/check.hpp"

namespace pumice::cli {
namespace {

using namespace std::string_view_literals;

// Of red, green and blue. Most published classifiers were trained on images that these had normalised.
constexpr std::array kImageNetMean = {0.485, 0.456, 0.406};
constexpr std::array kImageNetDeviation = {0.229, 0.224, 0.225};
// ITU-R BT.601's, which Pillow and OpenCV use too.
constexpr std::array kLumaWeights = {0.299f, 0.587f, 0.114f};
constexpr double kMaxValues = INT32_MAX;

struct Extent {
  int64_t width;
  int64_t height;
  bool operator==(const Extent&) const = default;
};

std::string format_as(Extent extent) { return fmt::format("{} x {}", extent.width, extent.height); }

bool looks_like_channels(const Dimension& dimension) {
  if (const auto* name = std::get_if<std::string>(&dimension))
    return *name == "c" || *name == "C" || name->find("hannel") != std::string::npos;
  const int64_t size = fixed_size(dimension).value_or(0);
  return size == 1 || size == 3 || size == 4;
}

std::string guess_layout(const TensorInfo& input) {
  const std::vector<Dimension> shape = input.shape.value_or(std::vector<Dimension>());
  if (shape.size() >= 3) {
    const bool are_first = looks_like_channels(shape[shape.size() - 3]);
    const bool are_last = looks_like_channels(shape.back());
    if (are_first != are_last) return std::string(shape.size() - 3, 'N') + (are_first ? "CHW" : "HWC");
    if (shape.size() == 3 && !are_first && !fixed_size(shape[0]) && fixed_size(shape[1]) && fixed_size(shape[2]))
      return "NHW";
  }
  fail<InputError>("the model takes {}, which does not show how an image fits; say it with --layout, such as NCHW",
                   describe_type(input));
}

/// A letter for each channel of the input: r, g, b, a for alpha, or y for brightness.
std::string choose_channels(const std::string& wanted, std::optional<int64_t> count) {
  if (wanted.empty()) {
    require<InputError>(!count || count == 1 || count == 3 || count == 4,
                        "the model takes {} channels, but an image gives 1, 3 or 4", count.value_or(0));
    return count == 1 ? "y" : (count == 4 ? "rgba" : "rgb");
  }
  const std::string letters = wanted == "grey" || wanted == "gray" ? "y" : wanted;
  require<InputError>(!count || count == std::ssize(letters), "--channels {} gives {}, but the model takes {}", wanted,
                      letters.size(), count.value_or(0));
  return letters;
}

/// An image as a viewer shows it, in the channels that an input takes.
class UprightImage {
 public:
  UprightImage(const Image& image, std::string channels)
      : image_(image), channels_(std::move(channels)), extent_{image.width, image.height}, y_step_(image.width) {
    // Each orientation says in which corner the upright image starts, and whether its rows are the stored columns.
    const int number = image.orientation;
    if (number == 2 || number == 3 || number == 7 || number == 8) {
      first_ += image.width - 1;
      x_step_ = -x_step_;
    }
    if (number == 3 || number == 4 || number == 6 || number == 7) {
      first_ += (image.height - 1) * image.width;
      y_step_ = -y_step_;
    }
    if (number >= 5) {
      std::swap(x_step_, y_step_);
      std::swap(extent_.width, extent_.height);
    }
  }

  Extent extent() const { return extent_; }
  int64_t channels() const { return std::ssize(channels_); }
  /// The value of a sample at its brightest.
  float white() const { return image_.sample_bytes == 1 ? UINT8_MAX : UINT16_MAX; }
  bool has_alpha() const { return image_.channels % 2 == 0; }
  /// Dropping alpha would show the colours of invisible pixels, which are arbitrary.
  bool lies_on_white() const { return has_alpha() && !channels_.ends_with('a'); }

  void read_row(int64_t y, float* values) const {
    const bool is_grey = image_.channels < 3;
    const bool blends = lies_on_white();
    for (int64_t x = 0; x < extent_.width; ++x) {
      const int64_t first = (first_ + y * y_step_ + x * x_step_) * image_.channels;
      const float alpha = has_alpha() ? sample(first + image_.channels - 1) : white();
      for (const char channel : channels_) {
        const float value = channel == 'a' ? alpha : (is_grey ? sample(first) : color(first, channel));
        *values++ = blends ? white() - (white() - value) * (alpha / white()) : value;
      }
    }
  }

 private:
  float sample(int64_t index) const {
    const uint8_t* bytes = image_.samples.get() + index * image_.sample_bytes;
    return static_cast<float>(image_.sample_bytes == 1 ? bytes[0] : bytes[0] << 8 | bytes[1]);
  }

  float color(int64_t red, char channel) const {
    if (channel != 'y') return sample(red + (channel == 'r' ? 0 : (channel == 'g' ? 1 : 2)));
    return kLumaWeights[0] * sample(red) + kLumaWeights[1] * sample(red + 1) + kLumaWeights[2] * sample(red + 2);
  }

  const Image& image_;
  std::string channels_;
  Extent extent_;
  int64_t first_ = 0;  // these three count stored pixels
  int64_t x_step_ = 1;
  int64_t y_step_;
};

/// The middle `part` of the image becomes the middle `resized` of the `whole` input.
struct Placement {
  Extent part;
  Extent resized;
  Extent whole;
};

/// `length` times `to` over `from`.
int64_t in_proportion(int64_t length, int64_t to, int64_t from) {
  const double exact = static_cast<double>(length) * static_cast<double>(to) / static_cast<double>(from);
  return std::llround(std::clamp(exact, 1.0, kMaxValues));
}

/// The largest extent inside `bounds` that has the proportions of `form`.
Extent largest_inside(Extent bounds, Extent form) {
  return {std::min(bounds.width, in_proportion(form.width, bounds.height, form.height)),
          std::min(bounds.height, in_proportion(form.height, bounds.width, form.width))};
}

Placement place(Extent image, std::optional<int64_t> width, std::optional<int64_t> height, std::string_view fit) {
  const Extent whole = {width.value_or(height ? in_proportion(image.width, *height, image.height) : image.width),
                        height.value_or(width ? in_proportion(image.height, *width, image.width) : image.height)};
  if (!width || !height || fit == "stretch") return {image, whole, whole};
  if (fit == "pad") return {image, largest_inside(whole, image), whole};
  return {largest_inside(image, whole), whole, whole};
}

/// The weights of the pixels from `first` on, along one axis, in one pixel of the result.
struct Taps {
  int64_t first;
  std::vector<float> weights;
};

// Bilinear. When it shrinks, the triangle widens so that every pixel counts, as in Pillow and torchvision.
std::vector<Taps> triangle_filter(int64_t length, int64_t part, int64_t resized) {
  const int64_t start = (length - part) / 2;
  const double step = static_cast<double>(part) / static_cast<double>(resized);
  const double reach = std::max(step, 1.0);
  std::vector<Taps> filter;
  for (int64_t index = 0; index < resized; ++index) {
    const double center = static_cast<double>(start) + (static_cast<double>(index) + 0.5) * step;
    Taps& taps = filter.emplace_back(Taps{std::max<int64_t>(std::llround(center - reach), 0), {}});
    for (int64_t pixel = taps.first; pixel < std::min<int64_t>(std::llround(center + reach), length); ++pixel)
      taps.weights.push_back(static_cast<float>(1 - std::abs(static_cast<double>(pixel) + 0.5 - center) / reach));
    const float total = std::accumulate(taps.weights.begin(), taps.weights.end(), 0.0f);
    for (float& weight : taps.weights) weight /= total;
  }
  return filter;
}

/// Adds the weighted sum of the runs of `count` values that the taps name.
void add_weighted(const Taps& taps, const float* runs, int64_t count, float* sums) {
  for (const float weight : taps.weights) {
    for (int64_t index = 0; index < count; ++index) sums[index] += weight * runs[index];
    runs += count;
  }
}

/// By row, column and channel, with zeros around the resized part.
std::vector<float> resample(const UprightImage& image, const Placement& placement) {
  const auto& [part, resized, whole] = placement;
  const int64_t channels = image.channels();
  const std::vector<Taps> across = triangle_filter(image.extent().width, part.width, resized.width);
  const std::vector<Taps> down = triangle_filter(image.extent().height, part.height, resized.height);
  const int64_t first_row = down.front().first;
  const int64_t row_count = down.back().first + std::ssize(down.back().weights) - first_row;
  const int64_t row_values = resized.width * channels;

  std::vector<float> row(image.extent().width * channels);
  std::vector<float> rows(row_count * row_values);
  for (int64_t y = 0; y < row_count; ++y) {
    image.read_row(first_row + y, row.data());
    for (int64_t x = 0; x < resized.width; ++x)
      add_weighted(across[x], &row[across[x].first * channels], channels, &rows[y * row_values + x * channels]);
  }
  std::vector<float> values(whole.height * whole.width * channels);
  const int64_t corner = (whole.height - resized.height) / 2 * whole.width + (whole.width - resized.width) / 2;
  for (int64_t y = 0; y < resized.height; ++y) {
    add_weighted(down[y], &rows[(down[y].first - first_row) * row_values], row_values,
                 &values[(corner + y * whole.width) * channels]);
  }
  return values;
}

Range default_scale(DType dtype) {
  if (dtype == DType::kI8) return {INT8_MIN, INT8_MAX};
  if (dtype == DType::kU16) return {0, UINT16_MAX};
  return is_integer(dtype) ? Range{0, UINT8_MAX} : Range{0, 1};
}

/// A sample becomes a number in `range`. From that the channel's mean is taken, and the rest divided by its deviation.
struct Scaling {
  Scaling(const MediaOptions& options, DType dtype, const std::string& channels)
      : range(options.scale.value_or(default_scale(dtype))), mean(options.mean), deviation(options.deviation) {
    if (!options.scale && mean.empty() && deviation.empty() && is_float(dtype) && channels.size() == 3) {
      for (const char channel : channels) {
        mean.push_back(kImageNetMean.at("rgb"sv.find(channel)));
        deviation.push_back(kImageNetDeviation.at("rgb"sv.find(channel)));
      }
    }
    for (const size_t count : {mean.size(), deviation.size()}) {
      require<InputError>(count <= 1 || count == channels.size(),
                          "--mean and --std take one number, or one for each of {} channels, but not {}",
                          channels.size(), count);
    }
  }

  void apply(std::span<float> values, size_t channels, double white) const {
    for (size_t channel = 0; channel < channels; ++channel) {
      const double shift = range.low - (mean.empty() ? 0 : mean[channel % mean.size()]);
      const double divisor = deviation.empty() ? 1 : deviation[channel % deviation.size()];
      for (size_t index = channel; index < values.size(); index += channels)
        values[index] = static_cast<float>((values[index] * (range.high - range.low) / white + shift) / divisor);
    }
  }

  std::string as_options() const {
    std::string text = fmt::format("--scale {}..{}", range.low, range.high);
    if (!mean.empty()) text += fmt::format(" --mean {}", fmt::join(mean, ","));
    if (!deviation.empty()) text += fmt::format(" --std {}", fmt::join(deviation, ","));
    return text;
  }

  Range range;
  std::vector<double> mean;
  std::vector<double> deviation;
};

std::string describe(const Image& image, const UprightImage& upright, const Placement& placement) {
  const auto& [part, resized, whole] = placement;
  std::string text = fmt::format("a {}{}{} image of {}", image.sample_bytes == 2 ? "16-bit " : "",
                                 image.channels < 3 ? "grey " : "", image.format, upright.extent());
  if (image.orientation != 1) text += " once turned as its EXIF data says";
  if (upright.lies_on_white()) text += ", laid over white";
  if (part != upright.extent()) text += fmt::format(", cropped to its middle {}", part);
  if (resized != part) text += fmt::format(", resized to {}", resized);
  if (whole != resized) text += fmt::format(", padded with black to {}", whole);
  return text;
}

}  // namespace

PreparedInput prepare_image(const Image& image, const TensorInfo& input, const MediaOptions& options) {
  const Layout layout(options.layout.empty() ? guess_layout(input) : options.layout, input, "HW");
  const std::string channels = choose_channels(options.channels, layout.size('C'));
  const Scaling scaling(options, input.dtype, channels);
  const UprightImage upright(image, channels);
  const std::string fit = options.fit.empty() ? "crop" : options.fit;
  const Placement placement = place(upright.extent(), layout.size('W'), layout.size('H'), fit);
  const auto [width, height] = placement.whole;
  require<InputError>(static_cast<double>(width) * static_cast<double>(height) * std::ssize(channels) <= kMaxValues,
                      "an image of {} is too large for a tensor", placement.whole);

  std::vector<float> values = resample(upright, placement);
  scaling.apply(values, channels.size(), upright.white());
  return {layout.arrange(values, "HWC", {height, width, upright.channels()}), describe(image, upright, placement),
          fmt::format("--layout {} --channels {} --fit {} {}", layout.letters(), channels == "y" ? "grey" : channels,
                      fit, scaling.as_options())};
}

}  // namespace pumice::cli
