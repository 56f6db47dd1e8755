// Lowering regions: which graph values each MLIR value stands for.
#include "formats/stablehlo/scope.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "graph/composites/captures.hpp"

namespace pumice::stablehlo {
namespace {

// Counted with calls inlined, since a few lines of nested calls can expand to more than any machine could hold.
constexpr int64_t kMaxOperations = 1'000'000;

// Checks the parts from `next` on, which it advances. A symbolic size that is declared as a number becomes that number.
void check_parts(const Type& type, Values& parts, size_t& next, bool is_mapped, std::string_view role) {
  for (const Type& item : type.items) check_parts(item, parts, next, is_mapped, role);
  if (type.kind == Type::Kind::kTuple) return;
  for (size_t part = 0; part < type.count_parts(); ++part) {
    require<ModelError>(next < parts.size(), "there is no {} for the type {}", role, type);
    Value& value = parts[next++];
    Shape shape = is_mapped && type.shape.empty() ? value.shape() : to_shape(type.shape);
    for (size_t axis = 0; axis < std::min(type.shape.size(), value.shape().size()); ++axis) {
      if (type.shape[axis] == Type::kUnknownSize) shape[axis] = value.shape()[axis];
    }
    require<ModelError>(value.dtype() == type.dtype && assume_shape(value, shape), "{} is declared for the {} {}", type,
                        role, value.type());
    value = fold_without_overflow(reshape(value, std::move(shape)));
  }
}

Value with_solved_symbols(const Progress& progress, Value x) {
  Shape shape = x.shape();
  for (Size& size : shape) {
    const std::optional<int> symbol = size.terms().size() == 1 ? bare_symbol(size.terms()[0]) : std::nullopt;
    if (symbol && progress.symbol_offsets.contains(*symbol)) size = size - progress.symbol_offsets.at(*symbol);
  }
  return reshape(x, shape);
}

class Deeper {
 public:
  explicit Deeper(int& depth) : depth_(depth) {
    require<UnsupportedError>(depth < kMaxNesting, "regions and calls nest more than {} deep", kMaxNesting);
    ++depth_;
  }
  ~Deeper() { --depth_; }
  Deeper(const Deeper&) = delete;
  Deeper& operator=(const Deeper&) = delete;

 private:
  int& depth_;
};

}  // namespace

std::optional<int> bare_symbol(const Size::Term& term) {
  const bool is_bare =
      term.coefficient == 1 && term.factors.size() == 1 && term.factors[0].kind == Size::Atom::Kind::kSymbol;
  return is_bare ? std::optional(term.factors[0].symbol) : std::nullopt;
}

bool assume_same_shape(Builder& builder, const Shape& a, const Shape& b) {
  return std::ranges::equal(a, b, [&](const Size& x, const Size& y) { return builder.assume_equal(x, y); });
}

Values Scope::call(Progress& progress, Builder& builder, const FunctionDef& function, const Values& arguments,
                   bool is_mapped) {
  if (!function.body) fail<ModelError>("the function {:?} has no body", function.name);
  // JAX asserts what it knows of the inputs and then calls the function proper, which is where we put that to use.
  Values given = arguments;
  for (Value& argument : given) argument = with_solved_symbols(progress, argument);
  return Scope(progress, builder, function, nullptr, is_mapped).run(*function.body, given);
}

Values Scope::run(const Region& region, const Values& arguments, bool is_mapped) const {
  const Deeper deeper(progress_.depth);
  const std::string node_name = progress_.node_name;
  Scope inner(progress_, builder_, function_, this, is_mapped || is_mapped_);
  inner.define(region.arguments, arguments, "argument");
  for (const Operation& operation : region.operations) inner.lower(operation);
  builder_.set_node_name(progress_.node_name = node_name);
  return inner.parts_of(region.results);
}

const Values& Scope::parts_of(ValueNumber number) const {
  if (const auto known = values_.find(number); known != values_.end()) return known->second;
  if (!outer_) internal_error("a value is used before it is lowered");
  return outer_->parts_of(number);
}

Values Scope::parts_of(std::span<const ValueNumber> numbers) const {
  Values parts;
  for (const ValueNumber number : numbers) std::ranges::copy(parts_of(number), std::back_inserter(parts));
  return parts;
}

void Scope::define(std::span<const ValueNumber> numbers, Values parts, std::string_view role) {
  size_t next = 0;
  for (const ValueNumber number : numbers) {
    const auto first = static_cast<ptrdiff_t>(next);
    check_parts(type_of(number), parts, next, is_mapped_, role);
    values_[number] = Values(parts.begin() + first, parts.begin() + static_cast<ptrdiff_t>(next));
  }
  if (next < parts.size()) fail<ModelError>("no type is declared for the {} {}", role, parts[next].type());
}

void Scope::lower(const Operation& operation) {
  check_cancelled();
  const auto place = [&](const Error& error) {
    progress_.is_placed = true;
    return fmt::format("{}: {}: {}", operation.position, operation.name, error.what());
  };
  try {
    require<UnsupportedError>(++progress_.operations <= kMaxOperations,
                              "with its functions inlined, the model has over {} operations", kMaxOperations);
    progress_.node_name = operation.label.empty() ? fmt::format("line {}", operation.position.line) : operation.label;
    builder_.set_node_name(progress_.node_name);
    define(operation.results, lower_operation(OperationCall(*this, operation)), "result");
  } catch (const ModelError& error) {
    if (progress_.is_placed) throw;
    throw ModelError(place(error));
  } catch (const UnsupportedError& error) {
    if (progress_.is_placed) throw;
    throw UnsupportedError(place(error));
  }
}

Enclosure::Enclosure(const Scope& outer, std::span<const Region> regions, const Values& own, const Values& fixed)
    : builder_(outer.builder_.nested()),
      scope_(outer.progress_, builder_, outer.function_, nullptr, false),
      operands_(own) {
  for (const Value value : own) own_.push_back(builder_.parameter(value.type()));
  Values captured = fixed;
  for (const Region& region : regions) std::ranges::copy(outer.parts_of(region.captures), std::back_inserter(captured));
  captured = capture(builder_, captured, operands_);
  builder_.set_node_name(outer.progress_.node_name);

  auto next = captured.begin();
  const auto take = [&](size_t count) {
    next += static_cast<ptrdiff_t>(count);
    return Values(next - static_cast<ptrdiff_t>(count), next);
  };
  fixed_ = take(fixed.size());
  for (const Region& region : regions) {
    for (const ValueNumber number : region.captures) scope_.values_[number] = take(outer.parts_of(number).size());
  }
}

}  // namespace pumice::stablehlo
