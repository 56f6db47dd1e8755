// What an ONNX file defines, as plain values.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "graph/literal.hpp"
#include "pumice/model.hpp"

namespace pumice::onnx {

struct GraphDef;

struct Attribute {
  /// Stands for an attribute of the enclosing function's call.
  struct Reference {
    std::string name;
  };

  std::string name;
  std::variant<std::monostate, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>,
               std::vector<std::string>, Literal, std::shared_ptr<const GraphDef>, Reference>
      value;
};

struct NodeDef {
  /// Decoding gives some nodes a meaning other than their operator's.
  enum class Role : uint8_t {
    kOperator,
    kTrim,   ///< See `split_off_trims`.
    kPhase,  ///< The atan2 of the first two inputs, in the type of the third. See phases.hpp.
    kPack,   ///< This and the next convert between a container and a tensor. See containers.hpp.
    kUnpack,
  };

  std::string name;
  std::string op_type;
  std::string domain;  ///< Empty for the standard operators.
  std::string overload;
  std::vector<std::string> inputs;   ///< One that is left out has an empty name.
  std::vector<std::string> outputs;  ///< One that nothing uses has an empty name.
  std::vector<Attribute> attributes;
  Role role = Role::kOperator;

  /// "Relu", "com.microsoft.Gelu"
  std::string operator_name() const;
  /// The prefix of messages: node "merge" (Concat)
  std::string label() const;
  bool converts_container() const { return role == Role::kPack || role == Role::kUnpack; }
  std::vector<const GraphDef*> subgraphs() const;
  /// Its inputs, and what its subgraphs capture.
  std::vector<std::string_view> names_read() const;
};

struct Initializer {
  std::string name;
  Literal value;
};

struct GraphDef {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<Initializer> initializers;
  std::vector<NodeDef> nodes;                     ///< Those that the outputs need, each after the ones that it reads.
  std::vector<std::string> captures;              ///< The names that it takes from the graphs around it.
  std::map<size_t, TensorInfo> declared_outputs;  ///< Those that are tensors of a stated type.
};

/// The version of each domain.
using Opsets = std::map<std::string, int64_t>;

struct FunctionDef {
  GraphDef body;
  Opsets opsets;
  std::vector<Attribute> defaults;
};

/// An input or output that is not a plain tensor. See containers.hpp.
struct Container {
  using Keys = std::variant<std::vector<int64_t>, std::vector<std::string>>;

  DType dtype = DType::kF32;  ///< Of the tensors or values that it holds.
  bool is_sequence = false;
  bool is_optional = false;
  std::optional<std::vector<Dimension>> shape = {};  ///< Of those tensors.
  std::optional<Keys> keys = {};                     ///< Set for a map: the key of each column of its row.
};

/// What a file says about its model, which changes no result.
struct Metadata {
  std::map<std::string, std::string> texts;  ///< Such as the producer's name, each by ONNX Runtime's name for it.
  int64_t version = 0;
  std::map<std::string, std::string> properties;
  std::map<std::string, std::vector<Dimension>> denotations;  ///< The inputs' dimensions that are "DATA_BATCH" or such.
};

struct ModelDef {
  GraphDef graph;
  Opsets opsets;
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::set<std::string> untyped_outputs;         ///< These have no declared element type, and are listed as f32.
  std::map<std::string, FunctionDef> functions;  ///< By operator name.
  std::map<std::string, Container> input_containers;
  std::map<std::string, Container> output_containers;
  std::vector<TensorInfo> overridable_initializers;  ///< Those that the graph also lists as inputs.
  Metadata metadata;
  std::set<std::string> unsupported_types;  ///< If there are any, the tensors that have them are missing.
};

/// The element type that a `TensorProto.DataType` stands for, if Pumice has it.
std::optional<DType> dtype_from_code(int64_t code);
/// "FLOAT8E5M2". Throws ModelError for a number that is no type.
std::string_view type_name_from_code(int64_t code);

/// Follows each node whose outputs' sizes the data decides with a *trim* for each output, which takes a tensor with
/// room to spare and the shape to cut it to. A script can then stop between the two, and read that shape.
void split_off_trims(GraphDef& graph);

/// Sorts the nodes, drops the ones that no output needs, and finds the captures. Throws ModelError for a cycle, or for
/// a name that is defined twice.
void put_in_order(GraphDef& graph);

}  // namespace pumice::onnx
