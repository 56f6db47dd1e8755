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
        channels_(specializer.value(step.columns)),
        input_channels_(geometry_.channels()),
        interior_(geometry_.axes[2].interior()),
        stretches_(Cuts::even(geometry_.axes[2].positions, std::max(kTileElements / channels_, 4 * kPositionsAtOnce),
                              kPositionsAtOnce)),
        epilogue_(step, stretches_.size, channels_, specializer, workspace_) {
    if (const auto* pool = std::get_if<op::Pool>(&step.anchor->op)) {
      kind_ = pool->op == ScalarOp::kMax ? WindowRun::Kind::kMax : WindowRun::Kind::kSum;
    } else {
      filter_ = specializer.view(step.anchor->operands[1]);
      filter_.axes = {filter_k_axis(filter_), filter_.axes.back()};
      if (!specializer.is_packed(step.anchor->operands[1]))
        weights_ = workspace_.reserve<float>(geometry_.taps() * channels_);
    }
    const auto& [outer, middle, last] = geometry_.axes;
    const int64_t most_lines = std::min(outer.size, outer.extent) * std::min(middle.size, middle.extent);
    const int64_t most_taps = most_lines * std::min(last.size, last.extent);
    taps_ = workspace_.reserve<Tap>(most_taps);
    input_channels_.append(channels_ / input_channels_.extent(), 0);
    if (channels_ > 1 && (input_channels_.stride() != 1 || !input_channels_.is_strided())) {
      const int64_t pixels = last.input_index(stretches_.size - 1, last.size - 1) - last.input_index(0, 0) + 1;
      staged_ = workspace_.reserve<float>(most_lines * std::min(pixels, last.extent) * channels_);
      pixels_ = {last.extent, last.element_stride};
    }
    const int64_t cycles = stretches_.size * ceil_div(channels_, simd_.lanes) * most_taps * 2;
    work_ = work_of(geometry_.lines() * stretches_.count(), cycles + epilogue_.cycles(stretches_.size * channels_),
                    workspace_);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const int64_t line_index = item.index / stretches_.count();
      const Range stretch = stretches_[item.index % stretches_.count()];
      const Block tile = {{line_index * stretches_.extent + stretch.begin, stretch.count}, {0, channels_}};
      const Output output = epilogue_.output(tile.lines.begin, 0, bindings, item.workspace);
      const Patch patch = find_patch(geometry_.line(line_index), stretch, bindings, item.workspace);
      Tap* taps = taps_.in(item.workspace);
      WindowRun run = {.kind = kind_,
                       .channels = channels_,
                       .taps = taps,
                       .input = patch.data,
                       .position_stride = geometry_.axes[2].stride * patch.x_stride,
                       .weights = weights(bindings, item)};
      for (int64_t position = stretch.begin; position < stretch.end(); position += run.positions) {
        const bool is_interior = position >= interior_.begin && position < interior_.end();
        run.positions = is_interior ? std::min(interior_.end(), stretch.end()) - position : 1;
        run.tap_count = list_taps(patch, position, taps);
        run.out = output.at(position - stretch.begin, 0);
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

  /// The lines of the input that a stretch of positions reads. Pixel x of the line for taps z and y is at `offset(z, y)
  /// + x * x_stride`.
  struct Patch {
    Range zs, ys;  ///< The taps that are inside the input.
    const float* data;
    int64_t origin, z_stride, y_stride, x_stride;

    int64_t offset(int64_t z, int64_t y) const {
      return origin + (z - zs.begin) * z_stride + (y - ys.begin) * y_stride;
    }
  };

  Patch find_patch(const Geometry::Line& line, Range stretch, Bindings bindings, std::byte* workspace) const {
    const auto& [outer, middle, last] = geometry_.axes;
    const Range zs = outer.taps_inside(line.position[0]), ys = middle.taps_inside(line.position[1]);
    const Patch in_place = {zs,
                            ys,
                            geometry_.input.origin<float>(bindings),
                            line.image_offset + outer.input_index(line.position[0], zs.begin) * outer.element_stride +
                                middle.input_index(line.position[1], ys.begin) * middle.element_stride,
                            outer.dilation * outer.element_stride,
                            middle.dilation * middle.element_stride,
                            last.element_stride};
    if (!staged_) return in_place;

    const int64_t first = last.input_index(stretch.begin, 0);
    Range xs = last.inside(first, 1, last.input_index(stretch.end() - 1, last.size - 1) - first + 1);
    xs.begin += first;
    float* copy = staged_->in(workspace);
    const int64_t line_elements = xs.count * channels_;
    const Patch staged = {zs, ys, copy, -xs.begin * channels_, ys.count * line_elements, line_elements, channels_};
    for (int64_t z = zs.begin; z < zs.end(); ++z) {
      for (int64_t y = ys.begin; y < ys.end(); ++y, copy += line_elements) {
        gather_block(simd_, sizeof(float), in_place.data + in_place.offset(z, y), pixels_, input_channels_,
                     {xs, {0, channels_}}, copy, channels_);
      }
    }
    return staged;
  }

  /// Lists the taps that are inside the input, and says how many there are.
  int64_t list_taps(const Patch& patch, int64_t position, Tap* taps) const {
    const SpatialAxis &middle = geometry_.axes[1], &last = geometry_.axes[2];
    const Range xs = last.taps_inside(position);
    for (int64_t z = patch.zs.begin; z < patch.zs.end(); ++z) {
      for (int64_t y = patch.ys.begin; y < patch.ys.end(); ++y) {
        for (int64_t x = xs.begin; x < xs.end(); ++x) {
          *taps++ = {patch.offset(z, y) + last.input_index(position, x) * patch.x_stride,
                     ((z * middle.size + y) * last.size + x) * channels_};
        }
      }
    }
    return patch.zs.count * patch.ys.count * xs.count;
  }

  const Simd& simd_;
  Geometry geometry_;
  int64_t channels_;        // of the result
  AxisMap input_channels_;  // the one that each of those reads
  AxisMap pixels_;
  Range interior_;
  Cuts stretches_;  // of a line
  WorkspaceLayout workspace_;
  Epilogue epilogue_;
  WindowRun::Kind kind_ = WindowRun::Kind::kDepthwise;
  View filter_;
  std::optional<Place<float>> weights_;
  std::optional<Place<float>> staged_;  // a patch whose channels were not neighbours, or are repeated
  Place<Tap> taps_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_sliding_window(const plan::Step& step, Specializer& specializer) {
  return std::make_unique<SlidingWindow>(step, specializer);
}

}  // namespace pumice::cpu
