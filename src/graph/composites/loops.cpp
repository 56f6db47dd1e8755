// Loops inside a graph.
#include "graph/composites/loops.hpp"

#include "base/check.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/source.hpp"

namespace pumice {
namespace {

Values parameters_like(Builder& region, const Values& values) {
  Values parameters;
  for (const Value value : values) parameters.push_back(region.parameter(value.type()));
  return parameters;
}

Values chained(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

Values inlined(Builder& builder, const Graph& graph, const Values& arguments) {
  std::vector<Values> copies;
  const auto copies_of = [&](const std::vector<Ref>& refs) {
    Values values;
    for (const Ref ref : refs) values.push_back(copies[ref.node][ref.result]);
    return values;
  };
  for (const Guard& guard : graph.guards) std::ignore = builder.assume(guard);
  for (const Node& node : graph.nodes) {
    builder.set_node_name(node.name);
    copies.push_back(copies.size() < arguments.size()
                         ? Values{arguments[copies.size()]}
                         : builder.add(node.primitive, copies_of(node.operands), node.regions));
  }
  return copies_of(graph.results);
}

Values repeat_while(const Values& carried, const Values& fixed,
                    const std::function<Values(const Values&, const Values&)>& body) {
  Builder& outer = carried.at(0).builder();
  Builder region = outer.nested();
  const Values current = parameters_like(region, carried);
  const Values next = body(current, parameters_like(region, fixed));
  for (size_t i = 0; i < next.size(); ++i) {
    if (next[i].shape() != current.at(i).shape()) throw NeedsHost{};
  }
  return outer.add(op::While{}, chained(carried, fixed), {std::move(region).finish(next)});
}

Values repeat(Builder& builder, const Size& steps, const Values& carried, const Values& fixed,
              const std::function<Values(Value, const Values&, const Values&)>& body) {
  // The body comes first, as a graph of its own, since only it can tell what the loop has to collect.
  Builder region = builder.nested();
  const Value step = region.parameter({DType::kI32, {}});
  const Values current = parameters_like(region, carried);
  const Values given = body(step, current, parameters_like(region, fixed));
  require<ModelError>(given.size() >= carried.size(), "the body gives {} values, but must give {} at least",
                      given.size(), carried.size());
  Values state = chained({index_scalar(builder, steps) > 0, index_scalar(builder, 0)}, carried);
  for (const Value item : std::span(given).subspan(carried.size()))
    state.push_back(broadcast_to(builder.scalar(item.dtype(), 0), joined({steps}, item.shape())));
  const Graph once = std::move(region).finish(given);

  const Values last = repeat_while(state, fixed, [&](const Values& now, const Values& inputs) {
    Builder& inner = now[0].builder();
    Values next = inlined(inner, once, chained({now.begin() + 1, now.begin() + 2 + std::ssize(carried)}, inputs));
    for (size_t i = carried.size(); i < next.size(); ++i)
      next[i] = scatter(now[2 + i], now[1], unsqueeze(next[i], {0}), 0);
    const Value next_step = now[1] + 1;
    return chained({next_step < index_scalar(inner, steps), next_step}, next);
  });
  return {last.begin() + 2, last.end()};
}

}  // namespace pumice
