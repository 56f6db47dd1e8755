// Converts between a recipe's terms and the builder's own types.
#pragma once

#include <algorithm>
#include <concepts>

#include "base/check.hpp"
#include "formats/recipe/recipe.hpp"
#include "formats/recipe/tables.hpp"
#include "graph/operators.hpp"

namespace pumice::recipe {

template <typename T>
const T& content_of(const Term& term) {
  const T* content = std::get_if<T>(&term.content);
  if (content == nullptr) internal_error("a recipe passes an argument of the wrong kind");
  return *content;
}

/// Turns into whichever type a function takes.
class Reading {
 public:
  Reading(Tables& tables, const Term& term) : tables_(tables), term_(term) {}

  template <typename T>
  T as() const {
    return read(std::type_identity<T>());
  }

 private:
  template <typename T>
  using As = std::type_identity<T>;

  Reading item(size_t index) const { return {tables_, content_of<std::vector<Term>>(term_).at(index)}; }

  /// Those that are terms as they are.
  template <typename T>
  T read(As<T> /*type*/) const {
    return content_of<T>(term_);
  }
  int read(As<int> /*type*/) const { return static_cast<int>(as<int64_t>()); }
  Value read(As<Value> /*type*/) const { return tables_.values.at(as<ValueId>().index); }
  Size read(As<Size> /*type*/) const {
    const auto* symbolic = std::get_if<SizeId>(&term_.content);
    return symbolic ? tables_.sizes.at(symbolic->index) : as<int64_t>();
  }
  ScalarOp read(As<ScalarOp> /*type*/) const {
    for (int code = 0; code <= static_cast<int>(ScalarOp::kSelect); ++code) {
      if (info(static_cast<ScalarOp>(code)).name == content_of<std::string>(term_)) return static_cast<ScalarOp>(code);
    }
    internal_error("a recipe names an unknown scalar operation");
  }
  op::Slice::Range read(As<op::Slice::Range> /*type*/) const {
    return {item(0).as<Size>(), item(1).as<Size>(), item(2).as<int64_t>()};
  }
  WindowAxis read(As<WindowAxis> /*type*/) const {
    return {item(0).as<int64_t>(), item(1).as<int64_t>(), item(2).as<int64_t>(), item(3).as<Size>(),
            item(4).as<Size>()};
  }
  template <typename T>
  std::optional<T> read(As<std::optional<T>> /*type*/) const {
    return std::holds_alternative<std::monostate>(term_.content) ? std::nullopt : std::optional(as<T>());
  }
  template <typename T>
  std::vector<T> read(As<std::vector<T>> /*type*/) const {
    std::vector<T> items;
    for (const Term& term : content_of<std::vector<Term>>(term_)) items.push_back(Reading(tables_, term).as<T>());
    return items;
  }

  Tables& tables_;
  const Term& term_;
};

template <typename T>
  requires std::same_as<T, bool> || std::same_as<T, int64_t> || std::same_as<T, DType>
Term to_term(Tables& /*tables*/, T plain) {
  return {plain};
}

inline Term to_term(Tables& tables, Value value) {
  tables.values.push_back(value);
  return {ValueId{tables.values.size() - 1}};
}

inline Term to_term(Tables& tables, const Size& size) {
  if (size.is_constant()) return {size.constant()};
  const size_t index = std::ranges::find(tables.sizes, size) - tables.sizes.begin();
  if (index == tables.sizes.size()) tables.sizes.push_back(size);
  return {SizeId{index}};
}

template <typename T>
Term to_term(Tables& tables, const std::vector<T>& items) {
  std::vector<Term> terms;
  terms.reserve(items.size());
  for (const T& item : items) terms.push_back(to_term(tables, item));
  return {std::move(terms)};
}

}  // namespace pumice::recipe
