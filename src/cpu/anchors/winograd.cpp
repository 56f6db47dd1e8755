// 3 x 3 convolution by Winograd's method, which takes a quarter of the multiplications. Its rounding errors are a few
// times those of the plain sum, and an infinity or NaN in the input reaches all 4 x 4 results of its square.
#include "cpu/anchors/anchors.hpp"
#include "cpu/anchors/geometry.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// The points of a block of squares, before and after the products, should stay in the second-level cache.
constexpr int64_t kBlockElements = 176 << 10;
// But each block reads the whole filter, which is four times its usual size.
constexpr int64_t kFewestSquares = 3 * kTileRows;

/// Keeps the points out of each other's sets of the cache.
int64_t staggered(int64_t elements) {
  constexpr int64_t kLine = kCacheLineBytes / sizeof(float);
  return (ceil_div(elements, kLine) | 1) * kLine;
}

class Winograd final : public Routine {
 public:
  Winograd(const plan::Step& step, bool is_lean, Specializer& specializer)
      : simd_(specializer.simd()),
        is_lean_(is_lean),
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
        square_offsets_(blocks_.size),
        padding_(channels_),
        work_(work_of(blocks_.count() * panels_.count(), kWinogradPoints * blocks_.size * channels_, workspace_)) {
    AxisMap(blocks_.size, channels_).write_offsets({0, blocks_.size}, square_offsets_.data());
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t block = item.index / panels_.count();
      const Range squares = blocks_[block], columns = panels_[item.index % panels_.count()];
      if (item.previous < 0 || item.previous / panels_.count() != block)
        transform_input(squares, bindings, item.workspace);
      multiply(squares.count, columns, reinterpret_cast<const float*>(bindings[filter_]), item.workspace);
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

  void transform_input(Range squares, Bindings bindings, std::byte* workspace) const {
    const SpatialAxis &rows = geometry_.axes[1], &columns = geometry_.axes[2];
    std::array<const float*, kWinogradPoints> pixels;
    for (int64_t index = 0; index < squares.count; ++index) {
      const Square place = square(squares.begin + index);
      const float* image = geometry_.input.at<float>(place.image, bindings);
      const int64_t top = rows.input_index(place.y.begin, 0), left = columns.input_index(place.x.begin, 0);
      const Range ys = rows.inside(top, 1, kWinogradSide), xs = columns.inside(left, 1, kWinogradSide);
      pixels.fill(padding_.data());
      for (int64_t y = ys.begin; y < ys.end(); ++y) {
        for (int64_t x = xs.begin; x < xs.end(); ++x) {
          pixels[y * kWinogradSide + x] = image + (top + y) * rows.element_stride + (left + x) * columns.element_stride;
        }
      }
      simd_.winograd_input(channels_, pixels.data(), inputs_.in(workspace) + index * channels_, input_stride_);
    }
  }

  void multiply(int64_t squares, Range columns, const float* filter, std::byte* workspace) const {
    const int64_t planes = is_lean_ ? 3 * 3 : kWinogradPoints;
    const float* end = filter + planes * channels_ * panels_.extent;
    const float* next = filter + planes * channels_ * columns.begin;
    const Cuts runs = {channels_, is_lean_ ? kWinogradChannels : channels_};
    for (int64_t run = 0; run < runs.count(); ++run) {
      const int64_t plane = runs[run].count * columns.count;
      const float* points = std::exchange(next, next + planes * plane);
      if (is_lean_) simd_.winograd_filter(plane, points, filter_points_.in(workspace), filter_stride_);
      // Each product draws in what a later one will read: the next point, or a share of the next run.
      const int64_t share = planes * plane / kWinogradPoints;
      const float* upcoming = is_lean_ ? next : points + plane;
      for (int64_t point = 0; point < kWinogradPoints; ++point, upcoming += share) {
        if (upcoming >= end) upcoming = filter;
        float* products = products_.in(workspace) + point * product_stride_;
        simd_.multiply({.rows = squares,
                        .columns = columns.count,
                        .depth = runs[run].count,
                        .a = inputs_.in(workspace) + point * input_stride_ + runs[run].begin,
                        .row_offsets = square_offsets_.data(),
                        .b = is_lean_ ? filter_points_.in(workspace) + point * filter_stride_ : points + point * plane,
                        .b_stride = columns.count,
                        .upcoming = upcoming,
                        .upcoming_bytes = share * int64_t{sizeof(float)},
                        .partial = run > 0 ? products : nullptr,
                        .out = {products, simd_.panel_width}});
      }
    }
  }

  void write_results(Range squares, Range columns, Bindings bindings, std::byte* workspace) const {
    for (int64_t index = 0; index < squares.count;) {
      const Square first = square(squares.begin + index);
      const int64_t width = std::min((squares.count - index) * kWinogradResults, across_.extent - first.x.begin);
      const auto row = [&](int64_t y) {
        return (first.image * down_.extent + first.y.begin + y) * across_.extent + first.x.begin;
      };
      WinogradResults results = {.products = products_.in(workspace) + index * simd_.panel_width,
                                 .point_stride = product_stride_,
                                 .channels = columns.count,
                                 .height = first.y.count,
                                 .width = width};
      for (int64_t y = 0; y < results.height; ++y) {
        results.lines[y] = epilogue_.output(row(y), columns.begin, bindings, workspace, y * run_pixels_);
      }
      simd_.winograd_output(results);
      for (int64_t y = 0; y < results.height; ++y) {
        epilogue_.complete({{row(y), width}, columns}, results.lines[y], bindings, workspace);
      }
      index += ceil_div(width, kWinogradResults);
    }
  }

  const Simd& simd_;
  bool is_lean_;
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
  std::vector<int64_t> square_offsets_;
  std::vector<float> padding_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_winograd(const plan::Step& step, bool is_lean, Specializer& specializer) {
  return std::make_unique<Winograd>(step, is_lean, specializer);
}

}  // namespace pumice::cpu
