// A program as JAX runs it: one function, whose values may be complex or tokens, and which may call back to the host.
#include "formats/stablehlo/program.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/import.hpp"
#include "formats/stablehlo/rewrites.hpp"
#include "formats/stablehlo/scope.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

std::vector<Type> types_of_values(const FunctionDef& function, std::span<const ValueNumber> numbers) {
  std::vector<Type> types;
  for (const ValueNumber number : numbers) types.push_back(function.types[number]);
  return types;
}

std::vector<TensorInfo> describe_packed(std::span<const Type> types, std::string_view stem) {
  std::vector<TensorInfo> tensors;
  for (const TensorType& type : packed_types(types)) {
    const std::vector<int64_t> sizes = to_constants(type.shape);
    tensors.push_back(
        {fmt::format("{}{}", stem, tensors.size()), type.dtype, std::vector<Dimension>(sizes.begin(), sizes.end())});
  }
  return tensors;
}

}  // namespace

std::vector<TensorType> packed_types(std::span<const Type> types) {
  std::vector<TensorType> packed;
  for (const Type& type : types) {
    if (is_token(type)) continue;
    require<UnsupportedError>(
        type.kind != Type::Kind::kTuple && std::ranges::count(type.shape, Type::kUnknownSize) == 0,
        "only tensors of fixed sizes can pass to and from the host, and not {}", type);
    packed.push_back({type.dtype, joined(to_shape(type.shape), type.is_complex() ? Shape{2} : Shape())});
  }
  return packed;
}

Values pack(std::span<const Type> types, std::span<const Value> parts) {
  Values tensors;
  for (const Type& type : types) {
    if (!is_token(type)) tensors.push_back(type.is_complex() ? stack({parts[0], parts[1]}, parts[0].rank()) : parts[0]);
    parts = parts.subspan(type.count_parts());
  }
  return tensors;
}

Values unpack(std::span<const Type> types, std::span<const Value> tensors) {
  Values parts;
  for (auto next = tensors.begin(); const Type& type : types) {
    if (is_token(type)) continue;
    const Value tensor = *next++;
    for (int64_t part = 0; std::cmp_less(part, type.count_parts()); ++part)
      parts.push_back(type.is_complex() ? take(tensor, tensor.rank() - 1, part) : tensor);
  }
  return parts;
}

Program open_program(std::span<const std::byte> text, CallHost call_host) {
  const std::shared_ptr<ModuleDef> module = read_module(text);
  module->call_host = std::move(call_host);
  const auto place = module->function_by_name.find("main");
  require<ModelError>(place != module->function_by_name.end() && module->functions[place->second].body,
                      "the program has no function \"main\"");
  const FunctionDef& main = module->functions[place->second];
  const Region& body = *main.body;  // NOLINT(bugprone-unchecked-optional-access)
  Program program{types_of_values(main, body.arguments), main.is_donated, types_of_values(main, body.results)};

  thread_effects(*module);
  const bool has_effects = body.results.size() > program.results.size();
  const std::vector<Type> results = types_of_values(main, body.results);
  const auto build = [module, &main, has_effects, arguments = program.arguments, results](Builder& builder,
                                                                                          const Values& inputs) {
    Values parts = unpack(arguments, inputs);
    if (has_effects) parts.push_back(builder.scalar(DType::kBool, 1));
    Progress progress{*module};
    return pack(results, Scope::call(progress, builder, main, parts));
  };
  program.source = make_source(describe_packed(program.arguments, "arg"), describe_packed(results, "result"), build);
  return program;
}

}  // namespace pumice::stablehlo
