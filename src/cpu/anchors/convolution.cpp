// Convolution as an implicit GEMM, whose rows are the window's positions. Where im2col would copy each pixel once for
// every tap, this copies it once for each row of the filter, into strips in which the windows overlap:
//
//    strip of filter row 0   | p0 p1 p2 p3 p4 ...   each pixel with its channels
//                              [ row 0  ]
//                                 [ row 1  ]        the rows of A, for a filter 3 wide
#include "cpu/anchors/anchors.hpp"
#include "cpu/anchors/gemm.hpp"
#include "cpu/anchors/geometry.hpp"
#include "cpu/copy.hpp"

namespace pumice::cpu {
namespace {

// The strips of a block share the second-level cache with two slices of the filter.
constexpr int64_t kStripElements = 96 << 10;
// Fewer rows would not repay reading the filter, wherever the strips end up.
constexpr int64_t kFewestRows = 9 * kTileRows;

/// Copies the strips of the input that a block of positions reads into the cache, padded and channels-last. Along
/// the last axis a window is then one run of memory, which overlaps its neighbours'. Each tap of the other axes has
/// its own strip, and is one segment of K. If windows on the last axis have gaps, each tap there has its own too.
class Strips final : public RowSource {
 public:
  Strips(Geometry geometry, int64_t group_channels, const Simd& simd)
      : simd_(simd),
        geometry_(std::move(geometry)),
        last_(geometry_.axes[2]),
        channels_(group_channels),
        overlaps_(last_.dilation == 1 && last_.stride <= last_.size),
        window_pixels_(overlaps_ ? last_.size : 1),
        step_pixels_(overlaps_ ? last_.stride : 1) {}

  int64_t segments() const { return geometry_.taps() / window_pixels_; }
  int64_t k() const { return window_pixels_ * channels_; }

  int64_t most_rows() const override {
    return std::max(kFewestRows, kStripElements / std::max<int64_t>(1, segments() * step_pixels_ * channels_));
  }

  void reserve(int64_t rows, WorkspaceLayout& workspace) override {
    const int64_t lines = std::min(rows, rows / last_.positions + 2);
    strip_elements_ = (rows * step_pixels_ + lines * (window_pixels_ - step_pixels_)) * channels_;
    strips_ = workspace.reserve<float>(segments() * strip_elements_);
  }

  void fetch(int64_t group, Range rows, Bindings bindings, std::byte* workspace, int64_t* offsets) const override {
    const float* input = geometry_.input.origin<float>(bindings) + geometry_.channels().offset(group * channels_);
    int64_t used = 0;
    for (int64_t row = rows.begin; row < rows.end();) {
      const int64_t first = row % last_.positions, count = std::min(last_.positions - first, rows.end() - row);
      const int64_t pixels = (count - 1) * step_pixels_ + window_pixels_;
      copy_line(input, geometry_.line(row / last_.positions), first, pixels, strips_.in(workspace) + used);
      for (int64_t position = 0; position < count; ++position) *offsets++ = used + position * step_pixels_ * channels_;
      used += pixels * channels_;
      row += count;
    }
  }

  PanelGemm operand(int64_t /*group*/, Bindings /*bindings*/, std::byte* workspace) const override {
    return {.a = strips_.in(workspace), .segment_stride = strip_elements_};
  }

 private:
  /// Fills `pixels` of every strip, for the positions of one line from `first` on.
  void copy_line(const float* input, const Geometry::Line& line, int64_t first, int64_t pixels, float* strip) const {
    const SpatialAxis &outer = geometry_.axes[0], &middle = geometry_.axes[1];
    const int64_t step = overlaps_ ? 1 : last_.stride;
    for (int64_t outer_tap = 0; outer_tap < outer.size; ++outer_tap) {
      for (int64_t middle_tap = 0; middle_tap < middle.size; ++middle_tap) {
        const int64_t z = outer.input_index(line.position[0], outer_tap),
                      y = middle.input_index(line.position[1], middle_tap);
        const bool is_padding = z < 0 || z >= outer.extent || y < 0 || y >= middle.extent;
        for (int64_t tap = 0; tap < last_.size; tap += window_pixels_, strip += strip_elements_) {
          const int64_t x = last_.input_index(first, tap);
          const Range inside = is_padding ? Range{} : last_.inside(x, step, pixels);
          std::fill(strip, strip + inside.begin * channels_, 0.0f);
          std::fill(strip + inside.end() * channels_, strip + pixels * channels_, 0.0f);
          if (inside.count == 0) continue;
          const int64_t offset = line.image_offset + z * outer.element_stride + y * middle.element_stride +
                                 (x + inside.begin * step) * last_.element_stride;
          copy_block(simd_, sizeof(float), inside.count, channels_,
                     {input + offset, step * last_.element_stride, geometry_.channels().stride()},
                     {strip + inside.begin * channels_, channels_});
        }
      }
    }
  }

  const Simd& simd_;
  Geometry geometry_;
  SpatialAxis last_;
  int64_t channels_;
  bool overlaps_;
  int64_t window_pixels_;
  int64_t step_pixels_;
  int64_t strip_elements_ = 0;
  Place<float> strips_;
};

/// Whether each position reads one pixel, whose channels are neighbours.
bool is_pointwise(const Geometry& geometry) {
  return geometry.channels().stride() == 1 && std::ranges::all_of(geometry.axes, [](const SpatialAxis& axis) {
           return axis.size == 1 && axis.interior().count == axis.positions;
         });
}

View as_matrix(const Geometry& geometry, int64_t groups, int64_t group_channels) {
  View matrix = geometry.input;
  AxisMap rows = geometry.images();
  for (const SpatialAxis& axis : geometry.axes) {
    rows.append(axis.positions, axis.stride * axis.element_stride);
    matrix.offset += axis.input_index(0, 0) * axis.element_stride;
  }
  matrix.axes = {{groups, group_channels}, rows, {group_channels, 1}};
  return matrix;
}

bool suits_winograd(const plan::Step& step, const op::Convolution& convolution) {
  // The widest vector: the same model then takes the same way on every processor.
  constexpr int64_t kChannelUnit = 16;
  // The transformed filter is four times as large, which only pays if it is used for enough positions.
  constexpr int64_t kFewestPositions = 144;
  constexpr int64_t kSmallFilter = 256 * 256;

  const plan::Layout& input = step.anchor->operands[0].layout;
  if (convolution.groups != 1 || convolution.window.size() != 2 || input.stride(3) != 1) return false;
  for (const size_t index : {0, 1}) {
    const WindowAxis& axis = convolution.window[index];
    if (axis.size != 3 || axis.stride != 1 || axis.dilation != 1) return false;
    if (axis.positions(input.extent(1 + index)).bounds().high < kWinogradResults) return false;
  }
  const Size channels = input.extent(3);
  if (!channels.is_multiple_of(kChannelUnit) || !step.columns.is_multiple_of(kChannelUnit)) return false;
  const Interval positions = step.rows.bounds();
  return (is_at_most(channels * step.columns, kSmallFilter) ? positions.high : positions.low) >= kFewestPositions;
}

}  // namespace

ConvolutionMethod choose_method(const plan::Step& step, bool has_constant_floats) {
  const auto& convolution = std::get<op::Convolution>(step.anchor->op);
  const Shape filter = step.anchor->operands[1].layout.shape();
  // A group with more results fills enough of a GEMM's lanes.
  constexpr int64_t kLargestMultiplier = 7;
  if (convolution.groups > 1 && filter[filter.size() - 2] == 1 &&
      is_at_most(filter.back(), convolution.groups * kLargestMultiplier)) {
    return ConvolutionMethod::kDepthwise;
  }
  if (!has_constant_floats || !suits_winograd(step, convolution)) return ConvolutionMethod::kGemm;
  // A larger transformed filter would come from main memory, which takes as long as transforming it again.
  constexpr int64_t kLargestKeptFilter = 128 * 128;
  return is_at_most(filter[2] * filter[3], kLargestKeptFilter) ? ConvolutionMethod::kWinograd
                                                               : ConvolutionMethod::kLeanWinograd;
}

std::unique_ptr<Routine> make_convolution(const plan::Step& step, Specializer& specializer) {
  const plan::Anchor& anchor = *step.anchor;
  const plan::Tensor& weights = specializer.tensor(anchor.operands[1].tensor);
  const ConvolutionMethod method = choose_method(step, weights.pack && weights.dtype == DType::kF32);
  if (method == ConvolutionMethod::kDepthwise) return make_sliding_window(step, specializer);
  if (method != ConvolutionMethod::kGemm)
    return make_winograd(step, method == ConvolutionMethod::kLeanWinograd, specializer);

  Geometry geometry(anchor, specializer);
  const int64_t groups = std::get<op::Convolution>(anchor.op).groups, channels = geometry.channels().extent() / groups;
  View filter = specializer.view(anchor.operands[1]);
  const int64_t columns = filter.axes.back().extent() / groups, stride = filter.axes.back().stride();
  filter.axes = {{groups, columns * stride}, filter_k_axis(filter), {columns, stride}};

  GemmShape shape = {
      .batches = groups, .rows = specializer.value(step.rows), .columns = columns, .k = channels, .side_by_side = true};
  std::unique_ptr<RowSource> rows;
  if (is_pointwise(geometry)) {
    rows = rows_in_place(as_matrix(geometry, groups, channels));
  } else {
    auto strips = std::make_unique<Strips>(std::move(geometry), channels, specializer.simd());
    shape.segments = strips->segments();
    shape.k = strips->k();
    rows = std::move(strips);
  }
  return make_gemm(step, shape, std::move(rows), std::move(filter), specializer);
}

}  // namespace pumice::cpu
