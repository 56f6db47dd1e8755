// What a step means, one element at a time and in double precision. It shares no code with the back end.
#include "reference.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/check.hpp"
#include "base/half.hpp"
#include "base/visit.hpp"

namespace pumice::cpu::testing {
namespace {

__extension__ using Wide = __int128;
using enum ScalarOp;

Wide wide(Scalar x) { return is_signed_integer(x.dtype()) ? Wide{x.integer()} : Wide{x.bits()}; }

Scalar cast(Scalar x, DType to) {
  if (x.dtype() == DType::kF64 && to == DType::kF16) {
    return Scalar::of_real(to, static_cast<double>(static_cast<Half>(x.real())));
  }
  if (is_float(x.dtype()) || to == DType::kF64) return Scalar::of_real(to, x.real());
  if (to == DType::kBF16) return Scalar::of_real(to, static_cast<double>(wide(x)));
  return is_float(to) ? Scalar::of_real(to, static_cast<float>(wide(x))) : Scalar::of_integer(to, x.integer());
}

double apply_real(ScalarOp op, double a, double b) {
  // clang-format off
  switch (op) {
    case kNeg: return -a;
    case kAbs: return std::fabs(a);
    case kFloor: return std::floor(a);
    case kCeil: return std::ceil(a);
    case kRound: return std::rint(a);
    case kSqrt: return std::sqrt(a);
    case kExp: return std::exp(a);
    case kLog: return std::log(a);
    case kSin: return std::sin(a);
    case kCos: return std::cos(a);
    case kTanh: return std::tanh(a);
    case kErf: return std::erf(a);
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return a / b;
    case kRem: return std::fmod(a, b);
    case kPow: return std::pow(a, b);
    case kAtan2: return std::atan2(a, b);
    case kMin: return std::isunordered(a, b) ? NAN : std::fmin(a, b);
    case kMax: return std::isunordered(a, b) ? NAN : std::fmax(a, b);
    case kEqual: return a == b;
    case kLess: return a < b;
    default: return a <= b;
  }
  // clang-format on
}

Wide apply_integer(ScalarOp op, Scalar first, Scalar second) {
  const Wide a = wide(first), b = wide(second);
  const uint64_t shift = std::min<uint64_t>(second.bits(), 64);
  // clang-format off
  switch (op) {
    case kNeg: return -a;
    case kAbs: return a < 0 ? -a : a;
    case kNot: return first.dtype() == DType::kBool ? 1 - a : ~a;
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return first.bits() * second.bits();
    case kDiv: return b == 0 ? 0 : a / b;
    case kRem: return b == 0 ? 0 : a % b;
    case kMin: return std::min(a, b);
    case kMax: return std::max(a, b);
    case kAnd: return a & b;
    case kOr: return a | b;
    case kXor: return a ^ b;
    case kShiftLeft: return a << shift;
    case kShiftRight: return a >> shift;
    case kEqual: return a == b;
    case kLess: return a < b;
    default: return a <= b;
  }
  // clang-format on
}

Scalar reference_apply(ScalarOp op, DType result, std::span<const Scalar> operands) {
  const Scalar a = operands.front(), b = operands.back();
  if (op == kCast) return cast(a, result);
  if (op == kSelect) return operands[a.bits() != 0 ? 1 : 2];
  if (is_float(a.dtype())) return Scalar::of_real(result, apply_real(op, a.real(), b.real()));
  return Scalar::of_integer(result, static_cast<int64_t>(apply_integer(op, a, b)));
}

/// An anchor's operand, copied out in row-major order.
struct Dense {
  std::vector<int64_t> shape;
  std::vector<double> values;
};

std::vector<double> matmul(const Dense& a, const Dense& b) {
  const int64_t rows = a.shape[1], k_extent = a.shape[2], columns = b.shape[2];
  std::vector<double> result(a.shape[0] * rows * columns);
  for (int64_t row = 0; row < a.shape[0] * rows; ++row) {
    double* out = result.data() + row * columns;
    for (int64_t k = 0; k < k_extent; ++k) {
      const double factor = a.values[row * k_extent + k],
                   *line = b.values.data() + (row / rows * k_extent + k) * columns;
      for (int64_t column = 0; column < columns; ++column) out[column] += factor * line[column];
    }
  }
  return result;
}

std::vector<double> attention(const op::Attention& options, int64_t offset, const std::vector<Dense>& operands) {
  const Dense &q = operands[0], &k = operands[1];
  const auto [bias, mask, sinks, offsets, lengths] = AttentionExtras<Dense>::of(options, operands);
  const int64_t queries = q.shape[1], keys = k.shape[1], head_size = q.shape[2];
  Dense weights = {{q.shape[0], queries, keys}, std::vector<double>(q.shape[0] * queries * keys)};
  for (int64_t row = 0; row < q.shape[0] * queries; ++row) {
    const std::span scores(weights.values.data() + row * keys, keys);
    const int64_t batch = row / queries;
    const int64_t position = row % queries + offset + (offsets ? std::llround(offsets->values[batch]) : 0);
    const double sink = sinks ? sinks->values[batch] : -INFINITY;
    double largest = sink;
    for (int64_t key = 0; key < keys; ++key) {
      const double *query = q.values.data() + row * head_size,
                   *other = k.values.data() + (batch * keys + key) * head_size;
      double score = 0;
      for (int64_t index = 0; index < head_size; ++index) score += query[index] * other[index] * options.scale;
      if (options.softcap > 0) score = options.softcap * std::tanh(score / options.softcap);
      const bool is_seen = (!mask || mask->values[row * keys + key] != 0) && position - key <= options.keys_before &&
                           key - position <= options.keys_after &&
                           (!lengths || key < std::llround(lengths->values[batch]));
      const double addend = bias ? bias->values[row * keys + key] : 0;
      scores[key] = is_seen ? score + addend : options.fill + (options.bias_first ? 0 : addend);
      largest = std::max(largest, scores[key]);
    }
    double sum = std::exp(sink - largest);
    for (double& score : scores) sum += score = std::exp(score - largest);
    for (double& score : scores) score = options.zero_nan_rows && std::isnan(sum) ? 0 : score / sum;
  }
  return matmul(weights, operands[2]);
}

class Reference {
 public:
  Reference(const plan::Plan& plan, std::span<const int64_t> symbols, Memory& memory)
      : plan_(plan), symbols_(symbols), memory_(memory) {}

  void run(const plan::Step& step) {
    columns_ = value(step.columns);
    if (step.anchor) anchored_ = run_anchor(*step.anchor, value(step.rows));
    for (int64_t row = 0; row < value(step.rows); ++row) {
      // With no columns, what depends on one has no value.
      std::vector<std::vector<Scalar>> values(step.body.size());
      for (size_t id = 0; id < step.body.size(); ++id) values[id] = evaluate(step.body[id], row, values);
      for (const plan::Store& store : step.stores) {
        for (int64_t column = 0; column < (store.once_per_row ? 1 : columns_); ++column) {
          write(store.to.tensor, offset(store.to.layout, {row, column}), at(values[store.value], column));
        }
      }
    }
  }

 private:
  int64_t value(const Size& size) const { return size.evaluate(symbols_); }
  static Scalar at(const std::vector<Scalar>& line, int64_t column) { return line.at(line.size() == 1 ? 0 : column); }

  int64_t offset(const plan::AxisLayout& axis, int64_t index) const {
    int64_t total = 0;
    for (size_t digit = axis.size(); digit-- > 0 && index > 0; index /= value(axis[digit].extent)) {
      total += index % value(axis[digit].extent) * value(axis[digit].stride);
    }
    return total;
  }
  int64_t offset(const plan::Layout& layout, std::pair<int64_t, int64_t> index) const {
    return value(layout.offset) + offset(layout.axes[0], index.first) + offset(layout.axes[1], index.second);
  }

  Scalar read(plan::TensorId tensor, int64_t offset) const {
    const DType dtype = plan_.tensors[tensor].dtype;
    return Scalar::load(dtype, &memory_[tensor].at(offset * size_of(dtype)));
  }

  void write(plan::TensorId id, int64_t offset, Scalar x) {
    const plan::Tensor& tensor = plan_.tensors[id];
    if (tensor.saturates && std::isfinite(x.real()))
      x = Scalar::of_real(x.dtype(), std::clamp<double>(x.real(), -kLargestF16, kLargestF16));
    cast(x, tensor.dtype).store(&memory_[id].at(offset * size_of(tensor.dtype)));
  }

  Scalar look_up(const plan::body::Lookup& lookup, int64_t offset, int64_t index) {
    const int64_t extent = value(lookup.extent);
    if (lookup.fault && index < 0) index += extent;
    if (lookup.fault && (index < 0 || index >= extent)) write(*lookup.fault, 0, Scalar::of_integer(DType::kI32, 1));
    if (extent == 0) return Scalar::of_integer(plan_.tensors[lookup.from.tensor].dtype, 0);
    return read(lookup.from.tensor, offset + std::clamp<int64_t>(index, 0, extent - 1) * value(lookup.stride));
  }

  Scalar reduce(ScalarOp op, DType dtype, const std::vector<Scalar>& line) const {
    const DType working = is_float(dtype) ? DType::kF64 : dtype;
    Scalar total = identity_of(op, working);
    for (int64_t column = 0; column < columns_; ++column) {
      total = reference_apply(op, working, std::array{total, cast(at(line, column), working)});
    }
    return cast(total, dtype);
  }

  /// One value if it is plainly the same in all columns, and otherwise one for each.
  std::vector<Scalar> evaluate(const plan::Instruction& instruction, int64_t row,
                               const std::vector<std::vector<Scalar>>& values) {
    namespace body = plan::body;
    const DType dtype = arithmetic_type(instruction.dtype);
    if (const auto* immediate = instruction.as<body::Immediate>()) return {cast(immediate->value, dtype)};
    if (const auto* reduction = instruction.as<body::Reduce>())
      return {reduce(reduction->op, dtype, values[reduction->operand])};
    const auto* apply = instruction.as<body::Apply>();
    const bool is_uniform =
        apply && std::ranges::all_of(apply->operands, [&](auto id) { return values[id].size() == 1; });
    std::vector<Scalar> line;
    for (int64_t column = 0; column < (is_uniform ? 1 : columns_); ++column) {
      const Scalar result = match(
          instruction.kind,
          [&](const body::Position& position) {
            return Scalar::of_integer(dtype, offset(position.layout, {row, column}));
          },
          [&](const body::Load& load) { return read(load.from.tensor, offset(load.from.layout, {row, column})); },
          [&](const body::Lookup& lookup) {
            return look_up(lookup, offset(lookup.from.layout, {row, column}),
                           at(values[lookup.index], column).integer());
          },
          [&](const body::Apply&) {
            std::vector<Scalar> operands;
            for (const plan::InstructionId id : apply->operands) operands.push_back(at(values[id], column));
            return reference_apply(apply->op, apply->op == kCast ? instruction.dtype : dtype, operands);
          },
          [&](const auto&) { return Scalar::of_real(dtype, anchored_[row * columns_ + column]); });
      line.push_back(cast(result, dtype));
    }
    return line;
  }

  Dense densify(const plan::Access& access, const plan::OperandLookup* lookup = nullptr) const {
    Dense dense = {pumice::evaluate(access.layout.shape(), symbols_), {}};
    std::vector<int64_t> offsets = {value(access.layout.offset)};
    for (size_t axis = 0; axis < dense.shape.size(); ++axis) {
      std::vector<int64_t> longer;
      for (const int64_t outer : offsets) {
        for (int64_t index = 0; index < dense.shape[axis]; ++index)
          longer.push_back(outer + offset(access.layout.axes[axis], index));
      }
      offsets = std::move(longer);
    }
    if (lookup != nullptr) {
      const Dense indices = densify(lookup->indices);
      for (size_t at = 0; at < offsets.size(); ++at)
        offsets[at] +=
            std::clamp<int64_t>(std::llround(indices.values[at]), 0, value(lookup->extent) - 1) * value(lookup->stride);
    }
    for (const int64_t element : offsets) dense.values.push_back(read(access.tensor, element).real());
    return dense;
  }

  /// The pixel that a tap reads at a row of the result, unless it is padding.
  std::optional<int64_t> pixel(const Window& window, const Dense& x, int64_t row, int64_t tap) const {
    int64_t index = 0, weight = 1;
    for (size_t axis = window.size(); axis-- > 0;) {
      const WindowAxis& along = window[axis];
      const int64_t extent = x.shape[axis + 1], positions = value(along.positions(extent));
      const int64_t at = row % positions * along.stride + tap % along.size * along.dilation - value(along.pad_before);
      if (at < 0 || at >= extent) return std::nullopt;
      index += at * weight;
      weight *= extent;
      row /= positions;
      tap /= along.size;
    }
    return index + row * weight;
  }

  template <typename Visit>
  void for_each_tap(const Window& window, const Dense& x, int64_t rows, const Visit& visit) const {
    int64_t taps = 1;
    for (const WindowAxis& axis : window) taps *= axis.size;
    for (int64_t index = 0; index < rows * taps; ++index) {
      const auto found = pixel(window, x, index / taps, index % taps);
      if (found) visit(index / taps, index % taps, x.values.data() + *found * x.shape.back());
    }
  }

  std::vector<double> run_anchor(const plan::Anchor& anchor, int64_t rows) const {
    std::vector<Dense> operands;
    for (size_t index = 0; index < anchor.operands.size(); ++index)
      operands.push_back(densify(anchor.operands[index], anchor.lookup_of(index)));
    const auto convolve = [&](const op::Convolution& convolution) {
      std::vector<double> result(rows * columns_);
      const int64_t inputs = operands[0].shape.back() / convolution.groups, outputs = columns_ / convolution.groups;
      for_each_tap(convolution.window, operands[0], rows, [&](int64_t row, int64_t tap, const double* x) {
        double* out = result.data() + row * columns_;
        for (int64_t input = 0; input < inputs; ++input) {
          const double* filter = operands[1].values.data() + (tap * inputs + input) * columns_;
          for (int64_t column = 0; column < columns_; ++column)
            out[column] += x[column / outputs * inputs + input] * filter[column];
        }
      });
      return result;
    };
    const auto pool = [&](const op::Pool& options) {
      std::vector<double> result(rows * columns_, options.op == kMax ? -INFINITY : 0);
      for_each_tap(options.window, operands[0], rows, [&](int64_t row, int64_t /*tap*/, const double* x) {
        double* out = result.data() + row * columns_;
        for (int64_t column = 0; column < columns_; ++column)
          out[column] = apply_real(options.op, out[column], x[column]);
      });
      return result;
    };
    return match(
        anchor.op, convolve, pool, [&](const op::MatMul&) { return matmul(operands[0], operands[1]); },
        [&](const op::Attention& options) { return attention(options, value(options.offset), operands); },
        [](const op::AttentionMatMul&) -> std::vector<double> { internal_error("its reference is PyTorch"); });
  }

  const plan::Plan& plan_;
  std::span<const int64_t> symbols_;
  Memory& memory_;
  int64_t columns_ = 0;
  std::vector<double> anchored_;
};

}  // namespace

void run_reference(const plan::Plan& plan, const plan::Step& step, std::span<const int64_t> symbols, Memory& memory) {
  Reference(plan, symbols, memory).run(step);
}

}  // namespace pumice::cpu::testing
