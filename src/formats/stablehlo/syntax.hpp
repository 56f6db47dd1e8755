// An MLIR module as it was read. Operations look the same here whichever syntax spelled them.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/literal.hpp"

namespace pumice::stablehlo {

/// How deep regions, attributes, types and calls may nest. Reading and lowering recurse once for each level.
inline constexpr int kMaxNesting = 64;

using Integers = std::vector<int64_t>;

struct Position {
  int64_t line = 1;
  int64_t column = 1;
};
/// "line 3, column 14"
std::string format_as(const Position& position);

struct Type {
  enum class Kind : uint8_t { kTensor, kComplexTensor, kTuple };  ///< A token is an empty tuple.
  static constexpr int64_t kUnknownSize = -1;

  Kind kind = Kind::kTensor;
  DType dtype = DType::kF32;  ///< For a complex tensor, the type of each part.
  Integers shape = {};
  std::vector<Type> items = {};

  bool is_complex() const { return kind == Kind::kComplexTensor; }
  /// How many real tensors hold a value of this type.
  size_t count_parts() const;
};
/// Equal, but for unknown sizes.
bool are_compatible(const Type& a, const Type& b);
/// "f32[2,?]"
std::string format_as(const Type& type);

struct Attribute {
  /// A word is a string, a symbol, or a case of an enumeration. What Pumice has no use for is read as a unit.
  enum class Kind : uint8_t { kUnit, kInteger, kReal, kWord, kList, kDictionary, kElements, kResource };

  Kind kind = Kind::kUnit;
  std::string key = {};  ///< In a dictionary.
  int64_t integer = 0;
  double real = 0;
  std::string word = {};  ///< Also a resource's name.
  std::vector<Attribute> items = {};
  Type type = {};  ///< Of elements and resources.
  /// A vector of all the elements, or of one that is repeated. The two parts of a complex one are neighbours.
  std::optional<Literal> elements = {};

  const Attribute* find(std::string_view name) const;
};

/// Values are numbered through their function, in the order that they are defined.
using ValueNumber = uint32_t;

struct Operation;

struct Region {
  std::vector<ValueNumber> arguments;
  std::vector<Operation> operations;
  std::vector<ValueNumber> results;
  std::vector<ValueNumber> captures;  ///< What it uses from outside, in order.
};

struct Operation {
  std::string name;  ///< "stablehlo.add"
  Position position;
  std::string label;  ///< The name that its location gives it, if any.
  std::vector<ValueNumber> operands;
  std::vector<ValueNumber> results;
  /// By the names of the generic syntax. Dimension numbers and other structures are spread out into their members.
  Attribute attributes = {.kind = Attribute::Kind::kDictionary};
  std::vector<Region> regions;
};

struct FunctionDef {
  std::string name;
  Position position;
  bool is_public = true;
  /// For each argument and result: what the text calls it, or nothing.
  std::vector<std::string> argument_names;
  std::vector<std::string> result_names;
  std::vector<bool> is_donated;  ///< For each argument: whether JAX has marked it as given up by the caller.
  std::optional<Region> body;    ///< A declaration has none.
  std::vector<Type> types;       ///< Of each value, by its number.
};

/// Calls the host's function that has this index, and gives the bytes of each of its results.
using CallHost = std::function<std::vector<std::vector<std::byte>>(int64_t index, std::span<const Literal> operands)>;

struct ModuleDef {
  std::vector<FunctionDef> functions;
  std::map<std::string, size_t, std::less<>> function_by_name;
  std::map<std::string, Literal, std::less<>> resources;  ///< As bytes.
  CallHost call_host;                                     ///< Only of a program that JAX has just lowered.
};

/// Throws ModelError, with the line and column, for text that is malformed.
ModuleDef parse(std::string_view text);

}  // namespace pumice::stablehlo
