// Lowering regions: which graph values each MLIR value stands for.
#include "formats/stablehlo/scope.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"

namespace pumice::stablehlo {
namespace {

// With its calls inlined. A few lines of text can call for more than any machine could hold.
constexpr int64_t kMaxOperations = 1'000'000;

// Checks the parts from `next` on, which it advances.
void check_parts(const Type& type, const Values& parts, size_t& next, bool is_mapped, std::string_view role) {
  for (const Type& item : type.items) check_parts(item, parts, next, is_mapped, role);
  if (type.kind == Type::Kind::kTuple) return;
  const auto fits = [](int64_t declared, const Size& size) {
    return declared == Type::kUnknownSize || size == declared;
  };
  for (size_t part = 0; part < type.count_parts(); ++part) {
    require<ModelError>(next < parts.size(), "there is no {} for the type {}", role, type);
    const Value value = parts[next++];
    const bool stands_for_each = is_mapped && type.shape.empty();
    require<ModelError>(
        value.dtype() == type.dtype && (stands_for_each || std::ranges::equal(type.shape, value.shape(), fits)),
        "{} is declared for the {} {}", type, role, value.type());
  }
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

Values Scope::call(Progress& progress, Builder& builder, const FunctionDef& function, const Values& arguments,
                   bool is_mapped) {
  if (!function.body) fail<ModelError>("the function {:?} has no body", function.name);
  return Scope(progress, builder, function, nullptr, is_mapped).run(*function.body, arguments);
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

const Values& Scope::parts_of(Slot slot) const {
  if (const auto known = values_.find(slot); known != values_.end()) return known->second;
  if (!outer_) internal_error("a value is used before it is lowered");
  return outer_->parts_of(slot);
}

Values Scope::parts_of(std::span<const Slot> slots) const {
  Values parts;
  for (const Slot slot : slots) std::ranges::copy(parts_of(slot), std::back_inserter(parts));
  return parts;
}

void Scope::define(std::span<const Slot> slots, const Values& parts, std::string_view role) {
  size_t next = 0;
  for (const Slot slot : slots) {
    const auto first = static_cast<ptrdiff_t>(next);
    check_parts(type_of(slot), parts, next, is_mapped_, role);
    values_[slot] = Values(parts.begin() + first, parts.begin() + static_cast<ptrdiff_t>(next));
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
    define(operation.results, lower_operation(Call(*this, operation)), "result");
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

  std::map<Ref, Value> inside;
  std::vector<Ref> constants;
  for (const Value value : captured) {
    if (outer.builder_.is_constant(value)) {
      constants.push_back(value.ref());
    } else if (!inside.contains(value.ref())) {
      inside.emplace(value.ref(), builder_.parameter(value.type()));
      operands_.push_back(value);
    }
  }
  const Values copies = inlined(builder_, extract(outer.builder_.graph(), constants, false), {});
  builder_.set_node_name(outer.progress_.node_name);
  for (size_t i = 0; i < constants.size(); ++i) inside.emplace(constants[i], copies[i]);

  const auto brought_in = [&](Values values) {
    for (Value& value : values) value = inside.at(value.ref());
    return values;
  };
  fixed_ = brought_in(fixed);
  for (const Region& region : regions) {
    for (const Slot slot : region.captures) scope_.values_[slot] = brought_in(outer.parts_of(slot));
  }
}

}  // namespace pumice::stablehlo
