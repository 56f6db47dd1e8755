// What JAX puts in a program for its runtime: calls back to Python, and Shardy's notes on how arrays are spread over
// devices, which mean nothing on one.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/program.hpp"
#include "formats/stablehlo/rewrites.hpp"
#include "graph/host_function.hpp"

namespace pumice::stablehlo {
namespace {

std::vector<Type> types_of(const OperationCall& call, std::span<const ValueNumber> numbers) {
  std::vector<Type> types;
  for (const ValueNumber number : numbers) types.push_back(call.scope().type_of(number));
  return types;
}

int64_t callback_index(const OperationCall& call) {
  for (const std::string_view key : {"mhlo.backend_config", "backend_config"}) {
    const Attribute* settings = call.find(key);
    if (const Attribute* index = settings ? settings->find("index") : nullptr) return index->integer;
  }
  fail<ModelError>("the callback has no index");
}

// With side effects, the last operand and result are the token that `thread_effects` has added.
Results call_back(const OperationCall& call) {
  const CallHost& call_host = call.scope().progress().module.call_host;
  require<UnsupportedError>(call_host != nullptr,
                            "a callback's function is not in the text, so it runs only on JAX's device or under "
                            "pumice.jax.jit, and cannot be saved");
  const std::vector<Type> operands = types_of(call, call.operation().operands);
  const std::vector<Type> results = types_of(call, call.operation().results);
  packed_types(operands);
  const std::vector<TensorType> packed = packed_types(results);
  if (packed.empty()) return Values();

  const size_t tokens = call.integer("has_side_effect", 0) != 0 ? 1 : 0;
  const auto run = [call_host, index = callback_index(call), packed, tokens](std::span<const Literal> given) {
    std::vector<std::vector<std::byte>> bytes = call_host(index, given.first(given.size() - tokens));
    require<InputError>(bytes.size() + tokens == packed.size(), "a callback gave {} results, but must give {}",
                        bytes.size(), packed.size() - tokens);
    bytes.resize(packed.size(), {std::byte{1}});
    std::vector<Literal> literals;
    for (size_t i = 0; i < packed.size(); ++i)
      literals.emplace_back(packed[i].dtype, to_constants(packed[i].shape), std::move(bytes[i]));
    return literals;
  };
  const op::Callback callback{std::make_shared<HostFunction>(HostFunction{packed, run})};
  return unpack(results, call.builder().add(callback, pack(operands, call.parts()), {}));
}

Results pass_on(const OperationCall& call) { return call.parts(); }

constexpr auto kOperators = std::to_array<Operator>({
    {kCallback, call_back},
    {kPartitionedCallback, call_back},
    {"sdy.manual_computation",
     [](const OperationCall& call) -> Results { return call.scope().run(call.region(), call.parts()); }},
    {"sdy.reshard", pass_on},
    {"sdy.sharding_group", [](const OperationCall&) -> Results { return Values(); }},
    {"@SPMDFullToShardShape", pass_on},
    {"@SPMDShardToFullShape", pass_on},
});

}  // namespace

std::span<const Operator> jax_runtime_operators() { return kOperators; }

}  // namespace pumice::stablehlo
