// Reading the operations of one function, in the generic syntax and in each operator's own.
#pragma once

#include <unordered_map>

#include "formats/stablehlo/scanner.hpp"

namespace pumice::stablehlo {

/// What `loc(...)` says, if it comes next: a name, or a reference such as "#loc3", or nothing.
std::string read_location(Scanner& scanner);

class BodyReader {
 public:
  struct Declaration {
    std::string name;
    Type type;
    Attribute attributes = {};
    std::string location = {};
  };
  using Declarations = std::vector<Declaration>;

  /// The type of each value is appended to `types`.
  BodyReader(Scanner& scanner, std::vector<Type>& types) : scanner_(scanner), types_(types) {}

  /// `(%a: tensor<f32>, ...)`
  Declarations read_declarations();
  /// `{ ... }`. If it has a label that declares arguments, those are appended to `arguments`.
  Region read_region(Declarations& arguments);

 private:
  struct Group {
    ValueNumber first;
    size_t count;
  };
  struct OpenRegion {
    ValueNumber first;
    std::vector<std::string> names = {};
    std::vector<ValueNumber> captures = {};
  };

  void define(const std::string& name, std::span<const Type> types, std::vector<ValueNumber>& numbers);
  ValueNumber read_operand();
  Operation read_operation();
  // These give the types of the results.
  std::vector<Type> read_generic(Operation& operation);
  std::vector<Type> read_custom(Operation& operation, size_t result_count);
  std::vector<Type> read_reduce(Operation& operation);
  std::vector<Type> read_scan(Operation& operation);
  std::vector<Type> read_while(Operation& operation);
  std::vector<Type> read_signature(const Operation& operation, size_t result_count);
  void check_operands(const Operation& operation, std::span<const Type> declared);

  void read_clause(Operation& operation);
  void read_setting(Operation& operation, std::string_view key);
  void read_slice_ranges(Operation& operation);
  Region applying(std::string name, const Operation& reduction);

  Scanner& scanner_;
  std::vector<Type>& types_;
  std::unordered_map<std::string, Group> values_;
  std::vector<OpenRegion> open_;
};

}  // namespace pumice::stablehlo
