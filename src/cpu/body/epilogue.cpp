// An anchor's body. Its first factor, additions and clamps are done in the anchor's registers, and the rest is
// interpreted while the tile is in the cache.
#include "cpu/body/epilogue.hpp"

#include <cmath>

#include "base/check.hpp"

namespace pumice::cpu {
namespace {

using plan::InstructionId;

/// Whether it is rows of neighbouring floats, one stride apart.
bool is_float_matrix(const View& view) {
  const AxisMap& columns = view.axes[1];
  return view.dtype == DType::kF32 && view.axes[0].is_strided() && columns.is_strided() &&
         (columns.stride() == 1 || columns.extent() == 1);
}

/// The one instruction that uses `value`, if it uses it once and nothing stores it.
std::optional<InstructionId> only_user(const plan::Step& step, InstructionId value) {
  if (std::ranges::count(step.stores, value, &plan::Store::value) > 0) return std::nullopt;
  std::vector<InstructionId> users;
  for (InstructionId id = value + 1; id < step.body.size(); ++id) {
    for (const InstructionId operand : step.body[id].operands()) {
      if (operand == value) users.push_back(id);
    }
  }
  return users.size() == 1 ? std::optional(users[0]) : std::nullopt;
}

}  // namespace

Epilogue::Epilogue(const plan::Step& step, int64_t rows, int64_t columns, Specializer& specializer,
                   WorkspaceLayout& workspace)
    : simd_(specializer.simd()) {
  ensure(!step.has_reductions(), "an epilogue has a reduction");
  const Space space(step, specializer);
  const InstructionId finished = take_finish(step, space);
  if (!step.stores.empty() && !step.stores[0].index && is_float_matrix(space.writes[0])) destination_ = space.writes[0];
  if (destination_ && step.stores.size() == 1 && step.stores[0].value == finished) return;
  rest_.emplace(step, space, Program::Options{.anchored = finished}, specializer);
  tile_stride_ = round_up(columns, simd_.lanes);
  tile_ = workspace.reserve<float>(rows * tile_stride_);
  block_lines_ = Cuts::even(rows, rest_->block_elements() / columns).size;
  rest_->reserve(block_lines_, columns, workspace);
}

/// Follows the anchor's result through all that a Finish can do, and gives the instruction that it ends as.
InstructionId Epilogue::take_finish(const plan::Step& step, const Space& space) {
  const auto is_anchored = [](const plan::Instruction& instruction) {
    return instruction.as<plan::body::Anchored>() != nullptr;
  };
  auto value = static_cast<InstructionId>(std::ranges::find_if(step.body, is_anchored) - step.body.begin());
  if (std::ranges::count_if(step.body, is_anchored) != 1 || !is_float(step.body[value].dtype)) return value;
  while (const std::optional<InstructionId> user = only_user(step, value)) {
    const auto* apply = step.body[*user].as<plan::body::Apply>();
    if (apply == nullptr || apply->operands.size() != 2) break;
    if (!take(step, space, apply->op, apply->operands[apply->operands[0] == value ? 1 : 0])) break;
    value = *user;
  }
  return value;
}

/// Makes `op` with `other` the last thing that the Finish does, if it can be.
bool Epilogue::take(const plan::Step& step, const Space& space, ScalarOp op, InstructionId other) {
  if (const auto* immediate = step.body[other].as<plan::body::Immediate>()) {
    const auto bound = static_cast<float>(immediate->value.real());
    const bool narrows = bound >= finish_.low && bound <= finish_.high;
    if (narrows && op == ScalarOp::kMax) finish_.low = bound;
    if (narrows && op == ScalarOp::kMin) finish_.high = bound;
    return narrows && (op == ScalarOp::kMax || op == ScalarOp::kMin);
  }
  const bool has_clamped = finish_.low != Finish().low || finish_.high != Finish().high;
  if (has_clamped || addend_ || step.body[other].as<plan::body::Load>() == nullptr) return false;
  const View& view = *space.reads[other];
  if (!is_float_matrix(view)) return false;
  if (op == ScalarOp::kMul && !factor_ && !bias_ && view.axes[0].is_uniform()) {
    factor_ = view;
    return true;
  }
  if (op != ScalarOp::kAdd) return false;
  (!bias_ && view.axes[0].is_uniform() ? bias_ : addend_) = view;
  return true;
}

Output Epilogue::output(int64_t row, int64_t column, Bindings bindings, std::byte* workspace, int64_t tile_row) const {
  const auto corner = [&](const View& view) {
    return view.origin<float>(bindings) + row * view.axes[0].stride() + column;
  };
  Output out = rest_ ? Output{tile_.in(workspace) + tile_row * tile_stride_, tile_stride_, finish_}
                     : Output{corner(*destination_), destination_->axes[0].stride(), finish_};
  if (destination_) {
    out.home = corner(*destination_);
    out.home_stride = destination_->axes[0].stride();
  }
  if (factor_) out.finish.factor = corner(*factor_);
  if (bias_) out.finish.bias = corner(*bias_);
  if (addend_) {
    out.finish.addend = corner(*addend_);
    out.finish.addend_stride = addend_->axes[0].stride();
  }
  return out;
}

void Epilogue::complete(const Block& tile, const Output& output, Bindings bindings, std::byte* workspace) const {
  if (!rest_) return;
  for (int64_t line = 0; line < tile.lines.count; line += block_lines_) {
    const Block block = {{tile.lines.begin + line, std::min(block_lines_, tile.lines.count - line)}, tile.columns};
    rest_->run(rest_->phases().front(), block, bindings, workspace,
               {output.data + line * output.stride, output.stride});
  }
}

void Epilogue::run(const Block& tile, const float* results, Bindings bindings, std::byte* workspace) const {
  const Output out = output(tile.lines.begin, tile.columns.begin, bindings, workspace);
  simd_.finish(tile.lines.count, tile.columns.count, results, tile.columns.count, out);
  complete(tile, out, bindings, workspace);
}

}  // namespace pumice::cpu
