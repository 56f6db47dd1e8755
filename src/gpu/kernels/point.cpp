// A step's body at one place in its space.
#include "gpu/kernels/point.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "base/visit.hpp"
#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/scalar_ops.hpp"

namespace pumice::gpu {
namespace {

namespace body = plan::body;

Expr component_of(const Exprs& components, int component) { return components[components.size() == 1 ? 0 : component]; }

// A store rounds by itself, and far more cheaply than a cast that must give an f32 again.
plan::InstructionId without_final_rounding(const Job& job, const plan::Store& store) {
  const plan::Instruction& value = job.step.body[store.value];
  const auto* cast = value.as<body::Apply>();
  const bool only_rounds = cast && cast->op == ScalarOp::kCast && value.dtype == job.dtype(store.to.tensor) &&
                           is_half(value.dtype) && job.step.body[cast->operands[0]].dtype == DType::kF32;
  return only_rounds ? cast->operands[0] : store.value;
}

Exprs make_components(int count, const std::function<Expr(int)>& function) {
  Exprs components;
  components.reserve(count);
  for (int component = 0; component < count; ++component) components.push_back(function(component));
  return components;
}

}  // namespace

Point::Point(Context& context, const plan::Step& step, Expr row, Expr column, int width)
    : context_(&context), step_(&step), row_(row), column_(column), width_(width), values_(step.body.size()) {}

const Exprs& Point::operator[](plan::InstructionId id) {
  std::optional<Exprs>& value = values_[id];
  if (!value) value = compute(step_->body[id]);
  return *value;
}

Expr Point::offset(const plan::Layout& layout, int component) {
  return context_->offset(layout, row_, column_ + component);
}

bool Point::is_uniform(const plan::Layout& layout) const {
  return layout.is_uniform(1) || (layout.stride(1) == 0 && layout.axes[1].back().extent.is_multiple_of(width_));
}

Exprs Point::load(const plan::Access& from, const Exprs& shifts, bool shifts_keep_runs) {
  const bool is_one_shift = shifts.size() == 1;
  if (is_one_shift && shifts_keep_runs && has_runs(from.layout, 1, width_)) {
    return context_->load(from.tensor, offset(from.layout, 0) + shifts[0], width_);
  }
  return make_components(is_one_shift && is_uniform(from.layout) ? 1 : width_, [&](int component) {
    return context_->load(from.tensor, offset(from.layout, component) + component_of(shifts, component), 1)[0];
  });
}

Exprs Point::look_up(const body::Lookup& lookup) {
  Kernel& k = context_->k;
  Exprs shifts = (*this)[lookup.index];
  const Expr extent = convert(k.value(context_->size(lookup.extent), Type::kU32), shifts[0].type());
  Expr is_faulty = false;
  for (Expr& shift : shifts) {
    const Expr index = lookup.fault ? select(shift < 0, shift + extent, shift) : shift;
    const Expr clamped = max(min(index, extent - 1), 0);
    is_faulty = is_faulty | (index != clamped);
    shift = convert(clamped, Type::kU32) * context_->size(lookup.stride);
  }
  if (const std::optional<plan::TensorId> fault = lookup.fault) {
    k.when(is_faulty, [&] { context_->store(*fault, 0, {k.value(1, Type::kI32)}); });
  }
  return load(lookup.from, shifts, lookup.stride.is_multiple_of(width_));
}

Exprs Point::compute(const plan::Instruction& instruction) {
  Kernel& k = context_->k;
  return match(
      instruction.kind,  //
      [&](const body::Immediate& immediate) { return Exprs{constant(k, immediate.value)}; },
      [&](const body::Position& position) {
        return make_components(is_uniform(position.layout) ? 1 : width_, [&](int component) {
          return convert(bitcast(k.value(offset(position.layout, component), Type::kU32), Type::kI32),
                         value_type(instruction.dtype));
        });
      },
      [&](const body::Load& plain) { return load(plain.from, {0}, true); },
      [&](const body::Lookup& lookup) { return look_up(lookup); },
      [&](const body::Apply& call) {
        size_t count = 1;
        for (const plan::InstructionId operand : call.operands) count = std::max(count, (*this)[operand].size());
        return make_components(static_cast<int>(count), [&](int component) {
          Exprs operands;
          for (const plan::InstructionId operand : call.operands)
            operands.push_back(component_of((*this)[operand], component));
          return apply(call.op, operands, step_->body[call.operands.back()].dtype, instruction.dtype);
        });
      },
      [](const auto&) -> Exprs { internal_error("a kernel did not supply its anchor or a reduction"); });
}

void Point::prefetch() {
  for (plan::InstructionId id = 0; id < values_.size(); ++id) {
    if (step_->body[id].as<body::Load>()) (*this)[id];
  }
}

void Point::store(Expr is_wanted, bool once_per_row) {
  for (const plan::Store& store : step_->stores) {
    if (store.once_per_row != once_per_row) continue;
    const Exprs& value = (*this)[without_final_rounding(context_->job, store)];
    if (store.index) {
      scatter(store.to, *store.index, value, is_wanted);
      continue;
    }
    const int run = has_runs(store.to.layout, 1, width_) ? width_ : 1;
    context_->k.when(is_wanted, [&] {
      for (int first = 0; first < width_; first += run) {
        context_->store(store.to.tensor, offset(store.to.layout, first),
                        make_components(run, [&](int component) { return component_of(value, first + component); }));
      }
    });
  }
}

void Point::scatter(const plan::Access& to, const plan::Store::Index& index, const Exprs& value, Expr is_wanted) {
  Kernel& k = context_->k;
  const Exprs& indices = (*this)[index.value];
  const int run =
      indices.size() == 1 && index.stride.is_multiple_of(width_) && has_runs(to.layout, 1, width_) ? width_ : 1;
  const Expr extent = context_->size(index.extent);
  Expr is_faulty = false;
  for (int first = 0; first < width_; first += run) {
    const Expr given = component_of(indices, first);
    const Expr place = bitcast(given, Type::kU32) + select(given < 0, extent, 0);  // huge, if it is still negative
    is_faulty = is_faulty | ((place >= extent) & (given != op::Scatter::kNowhere));
    k.when(is_wanted & (place < extent), [&] {
      context_->store(to.tensor, offset(to.layout, first) + place * context_->size(index.stride),
                      make_components(run, [&](int component) { return component_of(value, first + component); }));
    });
  }
  k.when(is_wanted & is_faulty, [&] { context_->store(index.fault, 0, {k.value(1, Type::kI32)}); });
}

void Point::set_anchor(Exprs components) {
  const std::vector<plan::Instruction>& instructions = step_->body;
  const auto anchor =
      std::ranges::find_if(instructions, [](const plan::Instruction& one) { return one.as<body::Anchored>(); });
  if (anchor != instructions.end()) set(anchor - instructions.begin(), std::move(components));
}

void Point::finish(Exprs anchored, Expr is_wanted) {
  set_anchor(std::move(anchored));
  store(is_wanted);
}

int natural_width(const Job& job) {
  const auto is_narrow = [&](plan::TensorId tensor) { return is_half(job.dtype(tensor)); };
  const bool has_halves =
      std::ranges::any_of(job.step.reads(), is_narrow) || std::ranges::any_of(job.step.writes(), is_narrow);
  return longest_run(job.step.columns, has_halves ? 8 : 4);
}

Outlet::Outlet(Context& context, Expr row, Expr is_wanted, Expr first_column, Expr column, int count, const Size& end,
               bool may_overhang)
    : width_(longest_run(end, count)) {
  const Expr limit = context.size(end);
  for (int component = 0; component < count; component += width_) {
    const Point point(context, row,
                      first_column + (may_overhang ? min(column + component, limit - width_) : column + component),
                      width_);
    points_.emplace_back(point, may_overhang ? is_wanted & (column + component < limit) : is_wanted).first.prefetch();
  }
}

void Outlet::finish(const Exprs& results) {
  auto next = results.begin();
  for (auto& [point, is_wanted] : points_) {
    point.finish({next, next + width_}, is_wanted);
    next += width_;
  }
}

}  // namespace pumice::gpu
