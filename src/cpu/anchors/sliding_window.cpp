// Pooling and depthwise convolution: windows that keep the channels apart.
#include "cpu/anchors/anchors.hpp"
#include "cpu/anchors/geometry.hpp"
#include "cpu/body/epilogue.hpp"

namespace pumice::cpu {
namespace {

// The results of one item of work, which an epilogue finds in the cache.
constexpr int64_t kTileElements = 8192;
// The kernel takes positions four at a time.
constexpr int64_t kPositionsAtOnce = 4;

class SlidingWindow final : public Routine {
 public:
  SlidingWindow(const plan::Step& step, Specializer& specializer)
      : simd_(specializer.simd()),
        geometry_(*step.anchor, specializer),
        channels_(geometry_.channels().extent()),
        interior_(geometry_.axes[2].interior()),
        pieces_(Cuts::even(geometry_.axes[2].positions, std::max(kTileElements / channels_, 4 * kPositionsAtOnce),
                           kPositionsAtOnce)),
        epilogue_(step, pieces_.size, channels_, specializer, workspace_) {
    if (const auto* pool = std::get_if<op::Pool>(&step.anchor->op)) {
      kind_ = pool->op == ScalarOp::kMax ? WindowRun::Kind::kMax : WindowRun::Kind::kSum;
    } else {
      filter_ = specializer.view(step.anchor->operands[1]);
      filter_.axes = {filter_depth(filter_), filter_.axes.back()};
      if (!specializer.is_packed(step.anchor->operands[1]))
        weights_ = workspace_.reserve<float>(geometry_.taps() * channels_);
    }
    int64_t most_taps = 1;
    for (const SpatialAxis& axis : geometry_.axes) most_taps *= std::min(axis.size, axis.extent);
    taps_ = workspace_.reserve<Tap>(most_taps);
    const int64_t cycles = pieces_.size * ceil_div(channels_, simd_.lanes) * most_taps * 2;
    work_ =
        work_of(geometry_.lines() * pieces_.count(), cycles + epilogue_.cycles(pieces_.size * channels_), workspace_);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t line_index = item.index / pieces_.count();
      const Geometry::Line line = geometry_.line(line_index);
      const Range piece = pieces_[item.index % pieces_.count()];
      const Block tile = {{line_index * pieces_.extent + piece.begin, piece.count}, {0, channels_}};
      const Output output = epilogue_.output(tile.lines.begin, 0, bindings, item.workspace);
      Tap* taps = taps_.in(item.workspace);
      WindowRun run = {.kind = kind_,
                       .channels = channels_,
                       .taps = taps,
                       .input = geometry_.input.origin<float>(bindings),
                       .position_stride = geometry_.axes[2].stride * geometry_.axes[2].element_stride,
                       .channel_stride = geometry_.channels().stride(),
                       .weights = weights(bindings, item)};
      for (int64_t position = piece.begin; position < piece.end(); position += run.positions) {
        const bool is_interior = position >= interior_.begin && position < interior_.end();
        run.positions = is_interior ? std::min(interior_.end(), piece.end()) - position : 1;
        run.tap_count = list_taps(line, position, taps);
        run.out = output.at(position - piece.begin, 0);
        simd_.slide_window(run);
      }
      epilogue_.complete(tile, output, bindings, item.workspace);
    });
  }

 private:
  /// The filter as [taps, channels]. Each thread packs its own copy of one that is not a constant.
  const float* weights(Bindings bindings, const ThreadPool::Item& item) const {
    if (!weights_) return reinterpret_cast<const float*>(bindings[filter_.binding]);
    if (item.previous < 0) {
      gather_block(simd_, sizeof(float), filter_.origin<float>(bindings), filter_.axes[0], filter_.axes[1],
                   {{0, geometry_.taps()}, {0, channels_}}, weights_->in(item.workspace), channels_);
    }
    return weights_->in(item.workspace);
  }

  /// Lists the taps that are inside the input, and says how many there are.
  int64_t list_taps(const Geometry::Line& line, int64_t position, Tap* taps) const {
    const auto& [outer, middle, last] = geometry_.axes;
    const Range zs = outer.taps_inside(line.position[0]), ys = middle.taps_inside(line.position[1]),
                xs = last.taps_inside(position);
    for (int64_t z = zs.begin; z < zs.end(); ++z) {
      for (int64_t y = ys.begin; y < ys.end(); ++y) {
        const int64_t offset = line.image_offset + outer.input_index(line.position[0], z) * outer.element_stride +
                               middle.input_index(line.position[1], y) * middle.element_stride;
        for (int64_t x = xs.begin; x < xs.end(); ++x) {
          *taps++ = {offset + last.input_index(position, x) * last.element_stride,
                     ((z * middle.size + y) * last.size + x) * channels_};
        }
      }
    }
    return zs.count * ys.count * xs.count;
  }

  const Simd& simd_;
  Geometry geometry_;
  int64_t channels_;
  Range interior_;
  Cuts pieces_;  // of a line
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  WindowRun::Kind kind_ = WindowRun::Kind::kDepthwise;
  View filter_;
  std::optional<Place<float>> weights_;
  Place<Tap> taps_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_sliding_window(const plan::Step& step, Specializer& specializer) {
  return std::make_unique<SlidingWindow>(step, specializer);
}

}  // namespace pumice::cpu
