// A small recurrent layer. A thread takes some rows of the batch through all the steps, with the weights in its cache.
#include <algorithm>

#include "cpu/standalone.hpp"

namespace pumice::cpu {
namespace {

class Recurrence final : public Routine {
 public:
  Recurrence(const plan::Standalone& standalone, Specializer& specializer)
      : simd_(specializer.simd()),
        layer_(std::get<op::Recurrence>(standalone.op)),
        result_(specializer.view(standalone.result)),
        steps_(result_.axes[0].extent() - layer_.states()),
        batch_(result_.axes[1].extent()),
        hidden_(result_.axes[2].extent()),
        width_(layer_.gates * hidden_),
        blocks_(Cuts::even(batch_, std::min(kMostRows, ceil_div(batch_, specializer.threads())))),
        packs_(blocks_.size >= kFewestRowsToPack && blocks_.size * steps_ >= kFewestProductsToPack) {
    for (const plan::Access& operand : standalone.operands) operands_.push_back(specializer.view(operand));
    for (int64_t row = 0; row < kMostRows; ++row) row_offsets_[row] = row * hidden_;
    WorkspaceLayout workspace;
    states_ = workspace.reserve<float>(2 * blocks_.size * hidden_);
    sums_ = workspace.reserve<float>(blocks_.size * width_);
    if (packs_) panels_ = workspace.reserve<float>(layer_.gates * panel_floats());
    work_ = work_of(blocks_.count(), steps_ * blocks_.size * width_ * (hidden_ / simd_.lanes + 4), workspace);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      const Range rows = blocks_[item.index];
      float* states = states_.in(item.workspace);
      const int64_t state_floats = blocks_.size * hidden_;
      if (packs_ && item.previous < 0) pack(operands_[1].origin<float>(bindings), panels_.in(item.workspace));
      for (int64_t state = 0; state < layer_.states(); ++state) {
        std::copy_n(operands_[3].origin<float>(bindings) + (state * batch_ + rows.begin) * hidden_,
                    rows.count * hidden_, states + state * state_floats);
      }
      for (int64_t step = 0; step < steps_; ++step) advance(step, rows, bindings, item.workspace);
      for (int64_t state = 0; state < layer_.states(); ++state) {
        std::copy_n(states + state * state_floats, rows.count * hidden_,
                    result_.origin<float>(bindings) + ((steps_ + state) * batch_ + rows.begin) * hidden_);
      }
    });
  }

 private:
  static constexpr int64_t kMostRows = 4 * kTileRows;
  // A GEMM needs its weights in panels, and the copy has to pay for itself.
  static constexpr int64_t kFewestRowsToPack = 2;
  static constexpr int64_t kFewestProductsToPack = 16;

  /// Of one gate.
  int64_t panel_floats() const { return hidden_ * round_up(hidden_, simd_.panel_width); }

  void pack(const float* weights, float* panels) const {
    std::fill_n(panels, layer_.gates * panel_floats(), 0.0f);
    for (int64_t gate = 0; gate < layer_.gates; ++gate) {
      for (int64_t column = 0; column < hidden_; column += simd_.panel_width) {
        simd_.copy(hidden_, std::min(simd_.panel_width, hidden_ - column), weights + gate * hidden_ + column, width_,
                   panels + gate * panel_floats() + column * hidden_, simd_.panel_width);
      }
    }
  }

  // Sets the sums of these gates to `vectors` times their weights, plus their bias.
  void recall(const float* vectors, int64_t rows, Range gates, Bindings bindings, std::byte* workspace) const {
    const float* bias = operands_[2].origin<float>(bindings);
    const Output sums = {sums_.in(workspace), width_, {.bias = bias}};
    if (!packs_) {
      const int64_t first = gates.begin * hidden_;
      for (int64_t row = 0; row < rows; ++row) {
        simd_.multiply_vector({.k = hidden_,
                               .columns = gates.count * hidden_,
                               .vector = vectors + row * hidden_,
                               .matrix = operands_[1].origin<float>(bindings) + first,
                               .stride = width_,
                               .bias = bias + first,
                               .out = sums.at(row, first).data});
      }
      return;
    }
    for (int64_t gate = gates.begin; gate < gates.end(); ++gate) {
      for (int64_t column = 0; column < hidden_; column += simd_.panel_width) {
        simd_.multiply({.rows = rows,
                        .columns = std::min(simd_.panel_width, hidden_ - column),
                        .k = hidden_,
                        .a = vectors,
                        .row_offsets = row_offsets_.data(),
                        .b = panels_.in(workspace) + gate * panel_floats() + column * hidden_,
                        .b_stride = simd_.panel_width,
                        .out = sums.at(0, gate * hidden_ + column)});
      }
    }
  }

  void advance(int64_t step, Range rows, Bindings bindings, std::byte* workspace) const {
    using enum CellStep::Kind;
    float* hidden = states_.in(workspace);
    float* second = hidden + blocks_.size * hidden_;
    const int64_t first = step * batch_ + rows.begin;
    const auto apply = [&](CellStep::Kind kind) {
      for (int64_t row = 0; row < rows.count; ++row) {
        float* output = result_.origin<float>(bindings) + (first + row) * hidden_;
        if (operands_.size() > 4 && operands_[4].origin<uint8_t>(bindings)[first + row] == 0) {
          std::fill_n(output, hidden_, 0.0f);
          if (kind == kGruReset) std::fill_n(second + row * hidden_, hidden_, 0.0f);
          continue;
        }
        simd_.advance_cell({.kind = kind,
                            .size = hidden_,
                            .inputs = operands_[0].origin<float>(bindings) + (first + row) * width_,
                            .sums = sums_.in(workspace) + row * width_,
                            .hidden = hidden + row * hidden_,
                            .second = second + row * hidden_,
                            .output = output});
      }
    };
    if (layer_.gates == op::Recurrence::kGru && !layer_.resets_product) {
      recall(hidden, rows.count, {0, 2}, bindings, workspace);
      apply(kGruReset);
      recall(second, rows.count, {2, 1}, bindings, workspace);
      apply(kGru);
    } else {
      recall(hidden, rows.count, {0, layer_.gates}, bindings, workspace);
      apply(layer_.gates == op::Recurrence::kLstm  ? kLstm
            : layer_.gates == op::Recurrence::kGru ? kGruOfProduct
                                                   : kElman);
    }
  }

  const Simd& simd_;
  op::Recurrence layer_;
  std::vector<View> operands_;
  View result_;
  int64_t steps_, batch_, hidden_, width_;
  Cuts blocks_;
  bool packs_;
  std::array<int64_t, kMostRows> row_offsets_ = {};
  Place<float> states_, sums_, panels_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_recurrence(const plan::Standalone& standalone, Specializer& specializer) {
  return std::make_unique<Recurrence>(standalone, specializer);
}

}  // namespace pumice::cpu
