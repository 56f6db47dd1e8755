// Text and maps as a model's outputs, which is how classifiers give their labels and probabilities.
//
// All such text comes from the model's own constants. So each string is given a number when the file is read, the graph
// works on those numbers, and the output's Labels turn them back.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/hash_map.hpp"
#include "formats/onnx/definitions.hpp"

namespace pumice::onnx {

class LabelCoder {
 public:
  /// A tensor of strings in the main graph, as i64.
  Literal add_tensor(std::vector<int64_t> shape, const std::vector<std::string>& strings);

  /// Rewrites the nodes that make or take text, so that they have numbers instead. Adds to `unsupported` what it
  /// cannot.
  void encode(GraphDef& graph, std::set<std::string>& unsupported);

  /// Of a value of that graph, if it stands for text or maps.
  std::optional<Labels> labels_of(const std::string& name) const;

 private:
  std::vector<int64_t> codes_of(const std::vector<std::string>& strings);
  bool is_text(const Literal& literal) const;
  bool is_text(const NodeDef& node, size_t input) const;
  /// Replaces an attribute of strings, if the node has it, by one of their numbers.
  bool recode(NodeDef& node, std::string_view name, std::string new_name);

  enum class Result : uint8_t { kNumbers, kText, kRefused };
  Result encode_node(NodeDef& node);
  Result encode_lookup(NodeDef& node);
  Result follow_text(NodeDef& node) const;

  HashMap<std::string, int64_t> codes_;
  Labels strings_;
  std::vector<Literal> tensors_;
  HashSet<std::string> text_values_;
  std::map<std::string, Labels> maps_;
};

}  // namespace pumice::onnx
