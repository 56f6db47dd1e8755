// Letting a region use values from outside.
#include "graph/composites/captures.hpp"

#include <map>

#include "graph/composites/folding.hpp"

namespace pumice {

Values capture(Builder& region, const Values& outer, Values& operands) {
  if (outer.empty()) return {};
  std::map<Ref, Value> inside;
  std::vector<Ref> copied;
  for (const Value value : outer) {
    if (value.builder().is_constant(value) || is_folded(value)) {
      copied.push_back(value.ref());
    } else if (!inside.contains(value.ref())) {
      inside.emplace(value.ref(), region.parameter(value.type()));
      operands.push_back(value);
    }
  }
  const Values copies = inlined(region, extract(outer[0].builder().graph(), copied, false), {});
  for (size_t i = 0; i < copied.size(); ++i) inside.emplace(copied[i], copies[i]);
  Values captured;
  for (const Value value : outer) captured.push_back(inside.at(value.ref()));
  return captured;
}

}  // namespace pumice
