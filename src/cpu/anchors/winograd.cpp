// 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3), which takes a quarter of the multiplications.
//
//    6 x 6 pixels --transform--> 36 points --a GEMM over the channels at each--> 36 points --transform--> 4 x 4 results
//
// It computes 4 x 4 results from a square of 6 x 6 pixels, and each result gets rounding errors in proportion to the
// whole square, not to its own window. So a square in which some window is far weaker than the rest, or which holds an
// infinity or a NaN, is computed by plain sums instead.
#include <algorithm>
#include <cmath>

#include "cpu/anchors/anchors.hpp"
#include "cpu/anchors/geometry.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// The points of a block of squares, before and after the GEMMs, should stay in the second-level cache.
constexpr int64_t kBlockElements = 176 << 10;
// But each block reads the whole filter, which is four times its usual size.
constexpr int64_t kFewestSquares = 3 * kTileRows;

/// Keeps the points out of each other's sets of the cache.
int64_t staggered(int64_t elements) {
  constexpr int64_t kLine = kCacheLineBytes / sizeof(float);
  return (ceil_div(elements, kLine) | 1) * kLine;
}

// How much more energy a square may have than its weakest window. An even square has four times as much, and at this
// limit the rounding errors are eight times those of an even one.
constexpr float kMaxEnergyRatio = 256;

using Pixels = std::array<const float*, kWinogradPoints>;

/// Whether Winograd's method is accurate for the `height` by `width` results of a square whose pixels have these
/// energies.
bool is_even(const std::array<float, kWinogradPoints>& energies, int64_t height, int64_t width) {
  std::array<float, kWinogradResults * kWinogradSide> columns;  // the sums of three rows
  for (size_t i = 0; i < columns.size(); ++i)
    columns[i] = energies[i] + energies[i + kWinogradSide] + energies[i + 2 * kWinogradSide];
  const auto window = [&](int64_t y, int64_t x) {
    const float* first = &columns[y * kWinogradSide + x];
    return first[0] + first[1] + first[2];
  };
  const float total = window(0, 0) + window(0, 3) + window(3, 0) + window(3, 3);
  float weakest = total;
  for (int64_t y = 0; y < height; ++y) {
    for (int64_t x = 0; x < width; ++x) weakest = std::min(weakest, window(y, x));
  }
  return std::isfinite(total) && total <= kMaxEnergyRatio * weakest;
}

class Winograd final : public Routine {
 public:
  Winograd(const plan::Step& step, bool is_lean, Specializer& specializer)
      : simd_(specializer.simd()),
        geometry_(*step.anchor, specializer),
        filter_(specializer.binding(step.anchor->operands[1].tensor)),
        channels_(geometry_.channels().extent()),
        down_{geometry_.axes[1].positions, kWinogradResults},
        across_{geometry_.axes[2].positions, kWinogradResults},
        panels_{specializer.value(step.columns), simd_.panel_width},
        blocks_(cut_squares(specializer.threads())),
        run_pixels_(std::min(blocks_.size, across_.count()) * kWinogradResults),
        epilogue_(step, kWinogradResults * run_pixels_, panels_.size, specializer, workspace_),
        input_stride_(staggered(blocks_.size * channels_)),
        product_stride_(staggered(blocks_.size * simd_.panel_width)),
        filter_stride_(staggered(kWinogradChannels * simd_.panel_width)),
        filter_points_(workspace_.reserve<float>(is_lean ? kWinogradPoints * filter_stride_ : 0)),
        inputs_(workspace_.reserve<float>(kWinogradPoints * input_stride_)),
        products_(workspace_.reserve<float>(kWinogradPoints * product_stride_)),
        is_even_(workspace_.reserve<bool>(blocks_.size)),
        plain_pixels_(workspace_.reserve<float>(kWinogradPoints * channels_)),
        plain_sums_(workspace_.reserve<float>(kWinogradResults * kWinogradResults * simd_.panel_width)),
        parts_{channels_, panels_.extent, is_lean},
        square_offsets_(blocks_.size),
        padding_(channels_),
        work_(work_of(blocks_.count() * panels_.count(), kWinogradPoints * blocks_.size * channels_, workspace_)) {
    AxisMap(blocks_.size, channels_).write_offsets({0, blocks_.size}, square_offsets_.data());
    for (int64_t index = 0; index < std::ssize(window_offsets_); ++index)
      window_offsets_[index] = (index / kWinogradResults * kWinogradSide + index % kWinogradResults) * channels_;
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t block = item.index / panels_.count();
      const Range squares = blocks_[block], columns = panels_[item.index % panels_.count()];
      if (item.previous < 0 || item.previous / panels_.count() != block)
        transform_input(squares, bindings, item.workspace);
      multiply(squares.count, columns, filter(bindings), item.workspace);
      write_results(squares, columns, bindings, item.workspace);
    });
  }

 private:
  Cuts cut_squares(int threads) const {
    const int64_t squares = geometry_.images().extent() * down_.count() * across_.count();
    const int64_t fitting =
        std::max(kFewestSquares, kBlockElements / (kWinogradPoints * (channels_ + simd_.panel_width)));
    // Every thread should get the same number of items.
    const int64_t items = round_up(ceil_div(squares, fitting) * panels_.count(), threads);
    return Cuts::even(squares, std::max(kTileRows, ceil_div(squares, ceil_div(items, panels_.count()))));
  }

  /// A square's image, and the positions that it covers.
  struct Square {
    int64_t image;
    Range y, x;
  };
  Square square(int64_t index) const {
    const int64_t line = index / across_.count();
    return {line / down_.count(), down_[line % down_.count()], across_[index % across_.count()]};
  }

  const float* filter(Bindings bindings) const { return reinterpret_cast<const float*>(bindings[filter_]); }

  /// The row of results that a square's line `y` starts at.
  int64_t row_of(const Square& place, int64_t y) const {
    return (place.image * down_.extent + place.y.begin + y) * across_.extent + place.x.begin;
  }

  Pixels pixels_of(const Square& place, Bindings bindings) const {
    const SpatialAxis &rows = geometry_.axes[1], &columns = geometry_.axes[2];
    const float* image = geometry_.input.at<float>(place.image, bindings);
    const int64_t top = rows.input_index(place.y.begin, 0), left = columns.input_index(place.x.begin, 0);
    const Range ys = rows.inside(top, 1, kWinogradSide), xs = columns.inside(left, 1, kWinogradSide);
    Pixels pixels;
    pixels.fill(padding_.data());
    for (int64_t y = ys.begin; y < ys.end(); ++y) {
      for (int64_t x = xs.begin; x < xs.end(); ++x) {
        pixels[y * kWinogradSide + x] = image + (top + y) * rows.element_stride + (left + x) * columns.element_stride;
      }
    }
    return pixels;
  }

  void transform_input(Range squares, Bindings bindings, std::byte* workspace) const {
    for (int64_t index = 0; index < squares.count; ++index) {
      const Square place = square(squares.begin + index);
      const Pixels pixels = pixels_of(place, bindings);
      simd_.winograd_input(channels_, pixels.data(), inputs_.in(workspace) + index * channels_, input_stride_);
      std::array<float, kWinogradPoints> energies;
      simd_.winograd_energies(channels_, pixels.data(), filter(bindings) + parts_.gains(), energies.data());
      is_even_.in(workspace)[index] = is_even(energies, place.y.count, place.x.count);
    }
  }

  void multiply(int64_t squares, Range columns, const float* filter, std::byte* workspace) const {
    const int64_t planes = parts_.is_lean ? 3 * 3 : kWinogradPoints;
    const float* end = filter + planes * channels_ * panels_.extent;
    const float* next = filter + planes * channels_ * columns.begin;
    const Cuts runs = {channels_, parts_.is_lean ? kWinogradChannels : channels_};
    for (int64_t run = 0; run < runs.count(); ++run) {
      const int64_t plane = runs[run].count * columns.count;
      const float* points = std::exchange(next, next + planes * plane);
      if (parts_.is_lean) simd_.winograd_filter(plane, points, filter_points_.in(workspace), filter_stride_);
      // Each GEMM prefetches what a later one will read: the next point, or a share of the next run.
      const int64_t share = planes * plane / kWinogradPoints;
      const float* upcoming = parts_.is_lean ? next : points + plane;
      for (int64_t point = 0; point < kWinogradPoints; ++point, upcoming += share) {
        if (upcoming >= end) upcoming = filter;
        float* products = products_.in(workspace) + point * product_stride_;
        simd_.multiply(
            {.rows = squares,
             .columns = columns.count,
             .k = runs[run].count,
             .a = inputs_.in(workspace) + point * input_stride_ + runs[run].begin,
             .row_offsets = square_offsets_.data(),
             .b = parts_.is_lean ? filter_points_.in(workspace) + point * filter_stride_ : points + point * plane,
             .b_stride = columns.count,
             .upcoming = upcoming,
             .upcoming_bytes = share * int64_t{sizeof(float)},
             .partial = run > 0 ? products : nullptr,
             .out = {products, simd_.panel_width}});
      }
    }
  }

  void write_results(Range squares, Range columns, Bindings bindings, std::byte* workspace) const {
    const bool* is_even = is_even_.in(workspace);
    for (int64_t index = 0; index < squares.count;) {
      const Square first = square(squares.begin + index);
      if (!is_even[index]) {
        write_plain_sums(first, columns, bindings, workspace);
        ++index;
        continue;
      }
      const int64_t in_line = std::min(squares.count - index, ceil_div(across_.extent - first.x.begin, across_.size));
      const int64_t count = std::find(is_even + index, is_even + index + in_line, false) - (is_even + index);
      WinogradResults results = {.products = products_.in(workspace) + index * simd_.panel_width,
                                 .point_stride = product_stride_,
                                 .channels = columns.count,
                                 .height = first.y.count,
                                 .width = std::min(count * kWinogradResults, across_.extent - first.x.begin)};
      for (int64_t y = 0; y < results.height; ++y) {
        results.lines[y] = epilogue_.output(row_of(first, y), columns.begin, bindings, workspace, y * run_pixels_);
      }
      simd_.winograd_output(results);
      for (int64_t y = 0; y < results.height; ++y) {
        epilogue_.complete({{row_of(first, y), results.width}, columns}, results.lines[y], bindings, workspace);
      }
      index += count;
    }
  }

  void write_plain_sums(const Square& place, Range columns, Bindings bindings, std::byte* workspace) const {
    float *pixels = plain_pixels_.in(workspace), *sums = plain_sums_.in(workspace);
    for (float* next = pixels; const float* pixel : pixels_of(place, bindings))
      next = std::copy_n(pixel, channels_, next);

    // One GEMM for each run of channels and each row of the filter, whose three taps are its segments.
    const float* weights = filter(bindings) + parts_.weights() + 3 * 3 * channels_ * columns.begin;
    const Cuts runs = {channels_, kWinogradChannels};
    for (int64_t part = 0; part < 3 * runs.count(); ++part) {
      const Range run = runs[part / 3];
      simd_.multiply({.rows = place.y.count * kWinogradResults,
                      .columns = columns.count,
                      .segments = 3,
                      .k = run.count,
                      .a = pixels + part % 3 * kWinogradSide * channels_ + run.begin,
                      .row_offsets = window_offsets_.data(),
                      .segment_stride = channels_,
                      .b = std::exchange(weights, weights + 3 * run.count * columns.count),
                      .b_stride = columns.count,
                      .partial = part > 0 ? sums : nullptr,
                      .out = {sums, simd_.panel_width}});
    }
    for (int64_t y = 0; y < place.y.count; ++y) {
      const Output line = epilogue_.output(row_of(place, y), columns.begin, bindings, workspace);
      simd_.finish(place.x.count, columns.count, sums + y * kWinogradResults * simd_.panel_width, simd_.panel_width,
                   line);
      epilogue_.complete({{row_of(place, y), place.x.count}, columns}, line, bindings, workspace);
    }
  }

  const Simd& simd_;
  Geometry geometry_;
  size_t filter_;
  int64_t channels_;
  Cuts down_;
  Cuts across_;
  Cuts panels_;
  Cuts blocks_;         // of the squares
  int64_t run_pixels_;  // the most results that a block has side by side
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  int64_t input_stride_;
  int64_t product_stride_;
  int64_t filter_stride_;
  Place<float> filter_points_;
  Place<float> inputs_;
  Place<float> products_;
  Place<bool> is_even_;  // for each square of the block
  Place<float> plain_pixels_;
  Place<float> plain_sums_;
  WinogradFilter parts_;
  std::vector<int64_t> square_offsets_;
  std::array<int64_t, kWinogradResults * kWinogradResults> window_offsets_ = {};  // within plain_pixels_
  std::vector<float> padding_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_winograd(const plan::Step& step, bool is_lean, Specializer& specializer) {
  return std::make_unique<Winograd>(step, is_lean, specializer);
}

}  // namespace pumice::cpu
