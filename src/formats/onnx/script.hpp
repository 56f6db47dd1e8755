// Runs an ONNX model as a script: its nodes in order, cut into subgraphs wherever the host has to step in.
//
// The cuts are found by trying. All that is left of a graph is imported as one subgraph, and a node that needs a value
// which only a run can tell starts the next. If it cannot be imported even there, the host runs the node itself.
#pragma once

#include <map>
#include <memory>

#include "formats/onnx/attributes.hpp"
#include "formats/onnx/decode.hpp"
#include "graph/script.hpp"

namespace pumice::onnx {

/// The script for these of the model's outputs. The model and the host must outlive it.
std::shared_ptr<Script> make_script(const ModelDef& model, Host& host, std::span<const size_t> outputs);

/// What a name stands for in a run, as an Item does in an import.
using Datum = std::variant<std::monostate, ScriptTensor, std::vector<ScriptTensor>>;
using Data = std::vector<Datum>;

/// One run of a node on the host.
struct HostCall : Attributes {
  Host& host;
  int64_t opset;
  Data inputs;
  /// Runs the subgraph that an attribute holds.
  std::function<Data(std::string_view attribute, Data inputs)> run_graph;
  /// Runs the node as a subgraph after all, if it can be imported for these inputs.
  std::function<std::optional<Data>()> run_imported;
  /// The node's own subgraphs by their jobs, which last from run to run.
  std::map<std::string, std::shared_ptr<LazySubgraph>>& subgraphs;
};

/// Control flow, sequences and optionals. Throws UnsupportedError for any other operator.
Data run_on_host(const std::string& operator_name, const HostCall& call);

}  // namespace pumice::onnx
