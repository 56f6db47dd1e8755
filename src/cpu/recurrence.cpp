// A small recurrent layer. A thread takes some rows of the batch through all the steps, with the weights in its cache.
// Where there is one row and the weights are many, the threads share each step's columns instead.
#include <algorithm>

#include "base/machine.hpp"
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
        packs_(blocks_.size >= kFewestRowsToPack && blocks_.size * steps_ >= kFewestProductsToPack),
        shares_columns_(batch_ == 1 && specializer.threads() > 1 && hidden_ * width_ > 2 * kWeightsPerPart),
        parts_(Cuts::even(hidden_, kWeightsPerPart / std::max<int64_t>(width_, 1), kPartUnit)) {
    for (const plan::Access& operand : standalone.operands) operands_.push_back(specializer.view(operand));
    for (int64_t row = 0; row < kMostRows; ++row) row_offsets_[row] = row * hidden_;
    WorkspaceLayout workspace;
    states_ = workspace.reserve<float>(2 * blocks_.size * hidden_);
    sums_ = workspace.reserve<float>(blocks_.size * width_);
    if (packs_) panels_ = workspace.reserve<float>(layer_.gates * panel_floats());
    work_ = work_of(blocks_.count(), steps_ * blocks_.size * width_ * (hidden_ / simd_.lanes + 4), workspace);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    if (shares_columns_)
      return run_rows(blocks_[0], {bindings, allocate_host_memory(work_.workspace_bytes).get(), &threads});
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      if (packs_ && item.previous < 0) pack(operands_[1].origin<float>(bindings), panels_.in(item.workspace));
      run_rows(blocks_[item.index], {bindings, item.workspace});
    });
  }

 private:
  static constexpr int64_t kMostRows = 4 * kTileRows;
  // A GEMM needs its weights in panels, and the copy has to pay for itself.
  static constexpr int64_t kFewestRowsToPack = 2;
  static constexpr int64_t kFewestProductsToPack = 16;
  // A part of the weights is half of a small second-level cache, in whole steps of `multiply_vector`.
  static constexpr int64_t kWeightsPerPart = 64 << 10;
  static constexpr int64_t kPartUnit = 8;
  // A thread's share of one row's columns is whole cache lines, and enough of them to stream.
  static constexpr int64_t kLeastShare = 128;
  static constexpr int64_t kShareUnit = kCacheLineBytes / sizeof(float);

  struct Setting {
    Bindings bindings;
    std::byte* workspace = nullptr;
    ThreadPool* threads = nullptr;  ///< Set if they share the columns of the one row.
  };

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

  void run_rows(Range rows, const Setting& setting) const {
    const Bindings bindings = setting.bindings;
    const auto own_state = [&](int64_t state) {
      return states_.in(setting.workspace) + state * blocks_.size * hidden_;
    };
    for (int64_t state = 0; state < layer_.states(); ++state) {
      std::copy_n(operands_[3].origin<float>(bindings) + (state * batch_ + rows.begin) * hidden_, rows.count * hidden_,
                  own_state(state));
    }
    for (int64_t step = 0; step < steps_; ++step) advance(step, rows, setting);
    for (int64_t state = 0; state < layer_.states(); ++state) {
      std::copy_n(own_state(state), rows.count * hidden_,
                  result_.origin<float>(bindings) + ((steps_ + state) * batch_ + rows.begin) * hidden_);
    }
  }

  // The weights may be more than the cache holds. Every other step therefore starts with the part that was read last.
  void multiply_row(const float* vector, Range columns, float* sums, int64_t step, Bindings bindings) const {
    const float* earlier = operands_[2].origin<float>(bindings) + columns.begin;
    for (int64_t turn = 0; turn < parts_.count(); ++turn) {
      const Range part = parts_[step % 2 == 0 ? turn : parts_.count() - 1 - turn];
      simd_.multiply_vector({.k = part.count,
                             .columns = columns.count,
                             .vector = vector + part.begin,
                             .matrix = operands_[1].origin<float>(bindings) + part.begin * width_ + columns.begin,
                             .stride = width_,
                             .bias = earlier,
                             .out = sums + columns.begin});
      earlier = sums + columns.begin;
    }
  }

  // Sets the sums of these gates to `vectors` times their weights, plus their bias.
  void recall(const float* vectors, int64_t rows, Range gates, int64_t step, const Setting& setting) const {
    const auto [bindings, workspace, threads] = setting;
    const Output sums = {sums_.in(workspace), width_, {.bias = operands_[2].origin<float>(bindings)}};
    const Range columns{gates.begin * hidden_, gates.count * hidden_};
    if (threads != nullptr) {
      const Cuts shares = Cuts::even(
          columns.count, std::max(kLeastShare, round_up(ceil_div(columns.count, int64_t{threads->size()}), kShareUnit)),
          kShareUnit);
      threads->parallel_for({.count = shares.count()}, [&](const ThreadPool::Item& item) {
        const Range share = shares[item.index];
        multiply_row(vectors, {columns.begin + share.begin, share.count}, sums.data, step, setting.bindings);
      });
      return;
    }
    if (!packs_) {
      for (int64_t row = 0; row < rows; ++row)
        multiply_row(vectors + row * hidden_, columns, sums.at(row, 0).data, step, bindings);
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

  void advance(int64_t step, Range rows, const Setting& setting) const {
    using enum CellStep::Kind;
    const Bindings bindings = setting.bindings;
    std::byte* const workspace = setting.workspace;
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
      recall(hidden, rows.count, {0, 2}, step, setting);
      apply(kGruReset);
      recall(second, rows.count, {2, 1}, step, setting);
      apply(kGru);
    } else {
      recall(hidden, rows.count, {0, layer_.gates}, step, setting);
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
  bool shares_columns_;
  Cuts parts_;  // of the weights' rows
  std::array<int64_t, kMostRows> row_offsets_ = {};
  Place<float> states_, sums_, panels_;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_recurrence(const plan::Standalone& standalone, Specializer& specializer) {
  return std::make_unique<Recurrence>(standalone, specializer);
}

}  // namespace pumice::cpu
