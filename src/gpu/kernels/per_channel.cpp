// Depthwise convolution and pooling: a thread slides a window over a few channels of a few neighbouring pixels.
//
//    input    . . . . . . . . . .     A segment is some taps along the last axis. What they cover for all the pixels
//    pixel 0  [ segment ]             is loaded at once, and each element serves every pixel that it lies under.
//    pixel 1    [ segment ]
#include <fmt/format.h>

#include <map>

#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/scalar_ops.hpp"
#include "gpu/kernels/window.hpp"

namespace pumice::gpu {
namespace {

// Larger windows are a loop over their segments.
constexpr int64_t kMaxUnrolledTaps = 25;
constexpr int64_t kLongestSegment = 11;

// What is done with the elements under a window. With a filter, they are multiplied by its weights and added.
struct Sliding {
  const Window& window;
  ScalarOp op = ScalarOp::kAdd;
  std::optional<plan::Access> filter = {};
  int64_t repeats = 1;  ///< How many output channels each input channel serves.
};

struct SlideShape {
  int pixels = 1;
  int channels = 1;
};

// Some channels whose loads have started.
class ChannelRun {
 public:
  ChannelRun(Context& context, const plan::Access& from, Expr base, Expr column, int width, int64_t repeats = 1)
      : dtype_(context.job.dtype(from.tensor)),
        run_(repeats == 1 && has_runs(from.layout, from.layout.axes.size() - 1, width) ? width : 1) {
    for (int first = 0; first < width; first += run_) {
      const Expr offset = base + context.offset(from.layout.axes.back(), (column + first) / repeats);
      runs_.push_back(context.fetch(from.tensor, offset, run_));
    }
  }

  void for_each_word(const std::function<void(Expr&)>& visit) {
    for (std::vector<Expr>& words : runs_) std::ranges::for_each(words, std::ref(visit));
  }

  Exprs values() const {
    Exprs values;
    for (const std::vector<Expr>& words : runs_)
      std::ranges::copy(decode(dtype_, words, run_), std::back_inserter(values));
    return values;
  }

 private:
  DType dtype_;
  int run_;
  std::vector<std::vector<Expr>> runs_;
};

// What a segment needs.
struct SegmentLoads {
  std::map<int64_t, std::pair<ChannelRun, Expr>> inputs;  // by their distance from the first, with whether they exist
  std::vector<ChannelRun> weights;                        // by tap

  void for_each_value(const std::function<void(Expr&)>& visit) {
    for (auto& [distance, input] : inputs) {
      input.first.for_each_word(visit);
      visit(input.second);
    }
    for (ChannelRun& run : weights) run.for_each_word(visit);
  }
};

int64_t segment_length(const Window& window, const Target& target) {
  int64_t length = std::min(window.back().size, target.architecture.has_spare_registers() ? kLongestSegment : 3);
  while (window.back().size % length != 0) --length;
  return length;
}

// One thread's work.
class Slider {
 public:
  Slider(Context& context, const Sliding& sliding, SlideShape shape, Expr first_pixel, Expr column)
      : context_(context),
        sliding_(sliding),
        shape_(shape),
        column_(column),
        at_(context, input_.layout, sliding.window, first_pixel) {
    while (std::ssize(totals_) < int64_t{shape.pixels} * shape.channels) totals_.push_back(context.k.var(padding_));
    const int64_t taps = count_taps(sliding.window);
    if (taps > kMaxUnrolledTaps) {
      loop_over_segments(taps / segment_);
    } else {
      for (int64_t tap = 0; tap < taps; tap += segment_) add(fetch(tap));
    }
  }

  Exprs results(int pixel) const {
    const auto first = totals_.begin() + int64_t{pixel} * shape_.channels;
    return {first, first + shape_.channels};
  }

 private:
  // Each iteration starts the loads of the next. Within one, compilers save registers by waiting for each in turn.
  void loop_over_segments(int64_t count) const {
    SegmentLoads loads = fetch(0);
    std::vector<Var> carried;
    loads.for_each_value([&](Expr& value) { carried.push_back(context_.k.var(value)); });
    const auto iteration = [&](Expr index) {
      loads.for_each_value([next = carried.begin()](Expr& value) mutable { value = *next++; });
      add(loads);
      fetch(min(index + 1, count - 1) * segment_).for_each_value([next = carried.begin()](Expr& value) mutable {
        *next++ = value;
      });
    };
    context_.k.loop(0, count, 1, iteration, Unrolling::kNone);
  }

  int64_t shift_of(int pixel, int64_t tap) const {
    return pixel * sliding_.window.back().stride + tap * sliding_.window.back().dilation;
  }

  SegmentLoads fetch(Expr first_tap) const {
    SegmentLoads loads;
    auto& [inputs, weights] = loads;
    for (int64_t tap = 0; tap < segment_; ++tap) {
      if (sliding_.filter) weights.push_back(fetch_weights(*sliding_.filter, first_tap + tap));
      for (int pixel = 0; pixel < shape_.pixels; ++pixel) {
        const int64_t shift = shift_of(pixel, tap);
        if (inputs.contains(shift)) continue;
        const auto [offset, exists] = at_.beside(first_tap, shift);
        const Expr base = select(exists, offset, context_.size(input_.layout.offset));
        inputs.try_emplace(shift, ChannelRun(context_, input_, base, column_, shape_.channels, sliding_.repeats),
                           exists);
      }
    }
    return loads;
  }

  void add(const SegmentLoads& loads) const {
    const auto& [inputs, weights] = loads;
    std::map<int64_t, Exprs> elements;
    for (int64_t tap = 0; tap < segment_; ++tap) {
      const Exprs factors = sliding_.filter ? weights[tap].values() : Exprs();
      for (int pixel = 0; pixel < shape_.pixels; ++pixel) {
        Exprs& values = elements[shift_of(pixel, tap)];
        if (values.empty()) {
          const auto& [run, exists] = inputs.at(shift_of(pixel, tap));
          for (const Expr value : run.values()) values.push_back(select(exists, value, padding_));
        }
        for (int channel = 0; channel < shape_.channels; ++channel) {
          const Var& total = totals_[pixel * shape_.channels + channel];
          total = sliding_.filter ? fma(values[channel], factors[channel], total)
                                  : accumulate(sliding_.op, total, values[channel], DType::kF32);
        }
      }
    }
  }

  ChannelRun fetch_weights(const plan::Access& filter, Expr tap) const {
    const plan::AxisLayout taps = filter.layout.merged(std::array{sliding_.window.size()}).axes[0];
    return {context_, filter, context_.size(filter.layout.offset) + context_.offset(taps, tap), column_,
            shape_.channels};
  }

  Context& context_;
  const Sliding& sliding_;
  SlideShape shape_;
  Expr column_;
  const plan::Access& input_ = context_.job.operand(0);
  WindowAt at_;
  const int64_t segment_ = segment_length(sliding_.window, context_.job.target);
  const double padding_ = sliding_.filter ? 0 : identity_of(sliding_.op, DType::kF32).real();
  std::vector<Var> totals_;  // by pixel and channel
};

// A thread with more results saves loads and conversions, but a small step is soonest done by many short threads. So
// the best guess is the largest shape that leaves threads enough.
std::vector<SlideShape> rank_slide_shapes(const Job& job, const Window& window) {
  constexpr auto kShapes = std::to_array<SlideShape>({{4, 8}, {4, 4}, {4, 2}, {1, 8}, {1, 4}, {1, 2}, {1, 1}});
  const bool overlaps = window.back().dilation == 1 && segment_length(window, job.target) > window.back().stride + 1;
  const int most_results = job.target.architecture.has_spare_registers() ? 32 : 8;
  const int width = natural_width(job);
  std::vector<SlideShape> shapes;
  std::ranges::copy_if(kShapes, std::back_inserter(shapes), [&](SlideShape shape) {
    return shape.channels <= width && shape.channels >= std::min(2, width) && (overlaps || shape.pixels == 1) &&
           shape.pixels * shape.channels <= most_results;
  });
  const int64_t enough_threads = int64_t{count_taps(window) > kMaxUnrolledTaps ? 256 : 512} * job.target.cores;
  const int64_t results = job.typical(job.step.rows * job.step.columns);
  const auto best = std::find_if(shapes.begin(), shapes.end() - 1, [&](SlideShape shape) {
    return results >= enough_threads * shape.pixels * shape.channels;
  });
  std::rotate(shapes.begin(), best, best + 1);
  return shapes;
}

plan::Kernel slide(const Job& job, const Sliding& sliding, std::string_view name) {
  const SlideShape shape = job.pick(rank_slide_shapes(job, sliding.window));
  const plan::Layout& input = job.operand(0).layout;
  Size lines = input.extent(0);
  for (size_t axis = 0; axis + 1 < sliding.window.size(); ++axis)
    lines = lines * sliding.window[axis].positions(input.extent(axis + 1));
  const Size line_length = sliding.window.back().positions(input.extent(sliding.window.size()));
  const Size stretches = ceil_div(line_length, shape.pixels);
  const Size runs = floor_div(job.step.columns, shape.channels);

  Context context(job, std::min(128, job.target.max_workgroup_threads));
  context.for_each_thread(lines * stretches * runs, [&](Expr thread) {
    const Expr column = thread % context.size(runs) * shape.channels;
    const Expr stretch = thread / context.size(runs);
    const Expr place = shape.pixels == 1 ? 0 : stretch % context.size(stretches) * shape.pixels;
    const Expr first_pixel =
        shape.pixels == 1 ? stretch : stretch / context.size(stretches) * context.size(line_length) + place;
    const auto point_of = [&](int pixel) {
      const bool may_overhang = pixel > 0 && !line_length.is_multiple_of(shape.pixels);
      const Expr exists = may_overhang ? place + pixel < context.size(line_length) : true;
      Point point(context, first_pixel + select(exists, pixel, 0), column, shape.channels);
      point.prefetch();
      return std::pair(point, exists);
    };
    auto [point, exists] = point_of(0);
    const Slider slider(context, sliding, shape, first_pixel, column);
    for (int pixel = 0; pixel < shape.pixels; ++pixel) {
      if (pixel > 0) std::tie(point, exists) = point_of(pixel);
      point.finish(slider.results(pixel), exists);
    }
  });
  return {{context.finish(fmt::format("{} by {}x{}", name, shape.pixels, shape.channels))}};
}

}  // namespace

bool is_depthwise(const plan::Anchor& anchor) {
  const auto* convolution = std::get_if<op::Convolution>(&anchor.op);
  return convolution && convolution->groups > 1 && anchor.operands[0].layout.shape().back() == convolution->groups;
}

plan::Kernel generate_depthwise(const Job& job, const op::Convolution& convolution) {
  const int64_t repeats = job.step.columns.constant() / convolution.groups;
  return slide(job, {convolution.window, ScalarOp::kAdd, job.operand(1), repeats}, "depthwise");
}

plan::Kernel generate_pool(const Job& job, const op::Pool& pool) { return slide(job, {pool.window, pool.op}, "pool"); }

}  // namespace pumice::gpu
