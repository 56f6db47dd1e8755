// Changes to a module as it was read: operators for composites, and ordinary types for small ones.
#include "formats/stablehlo/rewrites.hpp"

#include <algorithm>
#include <utility>

#include "base/small_types.hpp"
#include "formats/stablehlo/operator_table.hpp"

namespace pumice::stablehlo {
namespace {

// These only pass elements on, or work on their bits, which another type would change.
constexpr auto kKeepSmallTypes = std::to_array<std::string_view>({
    "func.call",
    "sdy.manual_computation",
    "sdy.sharding_constraint",
    "stablehlo.bitcast_convert",
    "stablehlo.broadcast_in_dim",
    "stablehlo.case",
    "stablehlo.composite",
    "stablehlo.constant",
    "stablehlo.count_leading_zeros",
    "stablehlo.custom_call",
    "stablehlo.get_tuple_element",
    "stablehlo.if",
    "stablehlo.optimization_barrier",
    "stablehlo.popcnt",
    "stablehlo.reshape",
    "stablehlo.rng_bit_generator",
    "stablehlo.shift_right_logical",
    "stablehlo.slice",
    "stablehlo.transpose",
    "stablehlo.tuple",
    "stablehlo.while",
    "chlo.next_after",
});

class Widener {
 public:
  explicit Widener(FunctionDef& function) : function_(function) {}

  void widen(Region& region) {
    std::vector<Operation> operations;
    for (Operation& operation : std::exchange(region.operations, {})) {
      for (Region& inner : operation.regions) widen(inner);
      std::vector<Operation> after;
      if (!keeps_small_types(operation)) {
        widen_uses(operation.operands, operations, operation.position);
        widen_definitions(operation.results, after, operation.position);
        for (Region& inner : operation.regions) widen_boundary(inner, operation.position);
      }
      operations.push_back(std::move(operation));
      std::ranges::move(after, std::back_inserter(operations));
    }
    region.operations = std::move(operations);
  }

 private:
  bool keeps_small_types(const Operation& operation) const {
    const auto is_complex = [&](ValueNumber number) { return function_.types[number].is_complex(); };
    if (operation.name == "stablehlo.convert")
      return std::ranges::none_of(operation.operands, is_complex) &&
             std::ranges::none_of(operation.results, is_complex);
    return std::ranges::count(kKeepSmallTypes, operation.name) > 0;
  }

  void widen_boundary(Region& region, const Position& position) {
    std::vector<Operation> operations;
    widen_definitions(region.arguments, operations, position);
    std::ranges::move(region.operations, std::back_inserter(operations));
    widen_uses(region.results, operations, position);
    region.operations = std::move(operations);
  }

  // These two put a wide value in the place of each small one, and append the conversion between them.

  void widen_uses(std::vector<ValueNumber>& numbers, std::vector<Operation>& operations, const Position& position) {
    for (ValueNumber& number : numbers) {
      if (!is_small(function_.types[number].dtype)) continue;
      const ValueNumber small = std::exchange(number, wide_twin(number));
      operations.push_back(
          {.name = "stablehlo.convert", .position = position, .operands = {small}, .results = {number}});
    }
  }

  void widen_definitions(std::vector<ValueNumber>& numbers, std::vector<Operation>& operations,
                         const Position& position) {
    const size_t first = operations.size();
    widen_uses(numbers, operations, position);
    for (Operation& conversion : std::span(operations).subspan(first)) conversion.operands.swap(conversion.results);
  }

  ValueNumber wide_twin(ValueNumber small) {
    Type type = function_.types[small];
    type.dtype = held_type(type.dtype);
    return add_value(function_, std::move(type));
  }

  FunctionDef& function_;
};

// The decomposition is kept for complex numbers, for which it is sure to be there.
void restore_chlo_in(const FunctionDef& function, Region& region) {
  const auto is_complex = [&](ValueNumber number) { return function.types[number].is_complex(); };
  for (Operation& operation : region.operations) {
    for (Region& inner : operation.regions) restore_chlo_in(function, inner);
    const Attribute* name = operation.name == "stablehlo.composite" ? operation.attributes.find("name") : nullptr;
    if (!name || !name->word.starts_with("chlo.") || !find_operator(name->word)) continue;
    if (std::ranges::any_of(operation.operands, is_complex)) continue;
    const Attribute* own = operation.attributes.find("composite_attributes");
    operation.name = name->word;
    operation.attributes.items = own ? std::vector(own->items) : std::vector<Attribute>();
  }
}

}  // namespace

void widen_small_types(FunctionDef& function) {
  if (function.body && std::ranges::any_of(function.types, is_small, &Type::dtype))
    Widener(function).widen(*function.body);
}

void restore_chlo(FunctionDef& function) {
  if (function.body) restore_chlo_in(function, *function.body);
}

}  // namespace pumice::stablehlo
