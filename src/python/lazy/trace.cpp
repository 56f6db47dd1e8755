// The calls that some values wait for, split into a structure and what may change under it.
#include "python/lazy/trace.hpp"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "base/dtype.hpp"
#include "base/internals.hpp"

namespace pumice::python::lazy {
namespace {

constexpr int64_t kAnySize = 2;

uint64_t walks = 0;

/// Visits each value behind some roots once, and counts the references to it and to its call from among those.
struct Walk {
  /// It stops early at a value that `admits` refuses.
  Walk(std::span<const ValuePtr> roots, const auto& admits) {
    for (const ValuePtr& root : roots) reach(root).is_root = true;
    for (size_t next = 0; next < values.size();) {  // the list grows meanwhile
      const Value& value = **values[next++];
      if (!admits(value, calls.size())) return;
      if (!value.call) continue;
      if (value.call->visit.walk != serial) {
        value.call->visit = {.walk = serial};
        calls.push_back(value.call.get());
        for (const ValuePtr& input : value.call->inputs) reach(input);
      }
      ++value.call->visit.references;
    }
    std::ranges::sort(calls, {}, &Call::serial);
    is_complete = true;
  }
  explicit Walk(std::span<const ValuePtr> roots) : Walk(roots, [](const Value&, size_t) { return true; }) {}

  Value::Visit& reach(const ValuePtr& value) {
    if (value->visit.walk != serial) {
      value->visit = {.walk = serial};
      values.push_back(&value);
    }
    ++value->visit.references;
    return value->visit;
  }

  uint64_t serial = ++walks;
  std::vector<const ValuePtr*> values;
  std::vector<Call*> calls;  // in the order of their recording
  bool is_complete = false;
};

int64_t number_of_result(const ValuePtr& value) { return value->call->visit.first_result + value->index; }

}  // namespace

bool Structure::operator==(const Structure& other) const {
  return lists == other.lists && leaf_types == other.leaf_types &&
         std::ranges::equal(forms, other.forms, [](nb::handle a, nb::handle b) { return a.is(b); });
}

nb::tuple Structure::unpack() const {
  auto next = lists.begin();
  const auto take_list = [&](bool is_shape) {
    nb::list list;
    for (int64_t count = *next++; count > 0; --count, ++next)
      list.append(is_shape && *next == kAnySize ? nb::none() : nb::object(nb::int_(*next)));
    return list;
  };
  nb::list calls;
  for (const nb::object& form : forms) calls.append(nb::make_tuple(form, take_list(false)));
  const nb::list roots = take_list(false);
  nb::list leaves;
  for (const ElementType* type : leaf_types) leaves.append(nb::make_tuple(type->dtype, take_list(true)));
  return nb::make_tuple(leaves, calls, roots);
}

Trace::Trace(std::vector<ValuePtr> wanted) : structure(std::make_shared<Structure>()) {
  std::erase_if(wanted, [](const ValuePtr& value) { return !value || !value->call; });
  const Walk walk(wanted);
  Key& lists = structure->lists;
  size_t hash = 0;
  for (int64_t results = 0; Call* call : walk.calls) {
    const Signature& signature = *call->signature;
    structure->forms.push_back(signature.form);
    hash = hash * 31 + std::hash<PyObject*>()(signature.form.ptr());
    lists.push_back(std::ssize(call->inputs));
    for (const ValuePtr& input : call->inputs) {
      if (!input->call && input->visit.number == 0) {
        leaves.push_back(input);
        input->visit.number = -std::ssize(leaves);
      }
      lists.push_back(input->call ? number_of_result(input) : input->visit.number);
    }
    sizes.insert(sizes.end(), signature.sizes.begin(), signature.sizes.end());
    numbers.insert(numbers.end(), call->numbers.begin(), call->numbers.end());
    call->visit.first_result = std::exchange(results, results + std::ssize(signature.results));
  }

  roots = std::move(wanted);
  std::ranges::sort(roots, {}, number_of_result);
  roots.erase(std::ranges::unique(roots).begin(), roots.end());
  lists.push_back(std::ssize(roots));
  for (const ValuePtr& root : roots) lists.push_back(number_of_result(root));
  for (const ValuePtr& leaf : leaves) {
    structure->leaf_types.push_back(leaf->layout->type);
    lists.push_back(std::ssize(leaf->layout->shape));
    for (const int64_t size : leaf->layout->shape) lists.push_back(std::min(size, kAnySize));
  }
  structure->hash = hash ^ KeyHash()(lists);
}

// A root lets go of its call when it is computed. Any other value that is held from outside keeps its call, and so all
// that the call reads.
std::vector<size_t> Trace::find_spent_leaves() const {
  if (std::ranges::none_of(leaves, [](const ValuePtr& leaf) { return leaf->was_overwritten; })) return {};
  const Walk walk(roots);
  for (const ValuePtr& leaf : leaves) ++leaf->visit.references;
  std::vector<Value*> survivors;
  const auto keep_inputs = [&](Call& call) {
    if (std::exchange(call.visit.survives, true)) return;
    for (const ValuePtr& input : call.inputs) survivors.push_back(input.get());
  };
  for (const ValuePtr* value : walk.values) {
    const std::shared_ptr<Call>& call = (*value)->call;
    if (value->use_count() > (*value)->visit.references) survivors.push_back(value->get());
    if (call && call.use_count() > call->visit.references) keep_inputs(*call);  // for another of its results
  }
  while (!survivors.empty()) {
    Value& value = *survivors.back();
    survivors.pop_back();
    value.visit.survives = true;
    if (value.call && !value.visit.is_root) keep_inputs(*value.call);
  }

  std::vector<size_t> spent;
  for (size_t place = 0; place < leaves.size(); ++place) {
    const Value& leaf = *leaves[place];
    if (leaf.was_overwritten && !leaf.visit.survives && leaf.array && Internals::of(*leaf.array).use_count() == 1)
      spent.push_back(place);
  }
  return spent;
}

void spoil(std::span<const ValuePtr> values) {
  std::unordered_map<const Call*, std::string> failures;
  for (const Call* call : Walk(values).calls) {
    for (const ValuePtr& input : call->inputs) {
      if (input->failure) failures.try_emplace(call, *input->failure);
      if (failures.contains(input->call.get())) failures.try_emplace(call, failures.at(input->call.get()));
    }
  }
  std::vector<std::shared_ptr<Call>> dropped;
  for (const ValuePtr& value : values) {
    if (!failures.contains(value->call.get())) continue;
    value->failure = failures.at(value->call.get());
    dropped.push_back(std::move(value->call));
  }
}

bool is_small_integer_work(const ValuePtr& value, size_t max_calls, int64_t max_bytes) {
  const auto admits = [&](const Value& part, size_t calls) {
    const ElementType& type = *part.layout->type;
    return calls <= max_calls && !part.failure && type.native && !is_float(*type.native) &&
           element_count(part.layout->shape) * type.bytes() <= max_bytes;
  };
  return Walk({&value, 1}, admits).is_complete;
}

}  // namespace pumice::python::lazy
