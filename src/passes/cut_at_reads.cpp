// Cuts a function into subgraphs where data decides a size.
//
// Sizes are read as early as they can be, so that reads which do not depend on each other share one wait for the
// device. All other work is done as late as it can be, so that it fuses with its users.
#include "passes/cut_at_reads.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "base/hash_map.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/host_function.hpp"
#include "graph/operators.hpp"

namespace pumice::passes {
namespace {

constexpr int kDead = INT32_MAX;

class Cutter {
 public:
  Cutter(Function function, const Evaluator& evaluator, bool keeps_parameters)
      : whole_(std::move(function)), graph_(whole_.body), evaluator_(evaluator), is_used_(whole_.symbol_count, true) {
    find_earliest();
    find_homes();
    contents_.resize(last_ + 1);
    for (uint32_t index = 0; keeps_parameters && last_ == 0 && index < graph_.parameter_count; ++index)
      contents_[0].inputs.insert({index, 0});
    for (int position = last_; position >= 0; --position) collect(position);
  }

  std::vector<Subgraph> cut() && {
    for (uint32_t index = 0; index < graph_.parameter_count; ++index) tensors_.emplace(Ref{index, 0}, index);
    std::vector<Subgraph> subgraphs;
    for (int position = 0; position <= last_; ++position) subgraphs.push_back(build(position));
    return subgraphs;
  }

 private:
  struct Contents {
    std::vector<uint32_t> nodes;
    std::set<Ref> inputs;
    std::set<Ref> outputs;  // what later subgraphs use
  };

  // Calls `visit` with each symbol that is read, and the node that reads it.
  void for_each_read(const Size& size, const auto& visit) const {
    if (readers_.empty()) return;
    for_each_symbol(size, [&](int symbol) {
      if (symbol >= whole_.symbol_count) visit(symbol, readers_.at(symbol - whole_.symbol_count));
    });
  }

  int earliest_for(const Size& size) const {
    int position = 0;
    for_each_read(size, [&](int, uint32_t reader) { position = std::max(position, earliest_[reader] + 1); });
    return position;
  }

  int position_of(const Guard& guard) const { return std::max(earliest_for(guard.left), earliest_for(guard.right)); }

  void find_earliest() {
    for (const Node& node : graph_.nodes) {
      int position = 0;
      bool has_data = node.as<op::Parameter>() || node.as<op::Seed>() || calls_host(node);
      for (const Ref operand : node.operands) {
        position = std::max(position, earliest_[operand.node]);
        has_data = has_data || has_data_[operand.node];
      }
      if (!readers_.empty())
        for_each_size(node, [&](const Size& size) { position = std::max(position, earliest_for(size)); });
      if (node.as<op::ReadSizes>())
        readers_.insert(readers_.end(), element_count(node.types[0].shape).constant(), earliest_.size());
      earliest_.push_back(position);
      has_data_.push_back(has_data);
    }
    is_used_.resize(whole_.symbol_count + readers_.size());
  }

  void find_homes() {
    homes_.assign(graph_.nodes.size(), kDead);
    const auto use = [&](const Size& size) {
      for_each_read(size, [&](int symbol, uint32_t reader) {
        is_used_[symbol] = true;
        homes_[reader] = earliest_[reader];
      });
    };
    for (const Guard& guard : whole_.guards) {
      use(guard.left);
      use(guard.right);
      last_ = std::max(last_, position_of(guard));
    }
    for (const Ref result : graph_.results) last_ = std::max(last_, earliest_[result.node]);
    for (const Ref result : graph_.results) homes_[result.node] = std::min(homes_[result.node], last_);
    for (size_t index = graph_.nodes.size(); index-- > 0;) {
      if (homes_[index] == kDead) continue;
      const Node& node = graph_.nodes[index];
      for (const Ref operand : node.operands) homes_[operand.node] = std::min(homes_[operand.node], homes_[index]);
      if (!readers_.empty()) for_each_size(node, use);
    }
  }

  // Repeating these costs less than storing them. It also keeps weights constant, and so packed, in every subgraph.
  bool is_repeated(uint32_t index) const {
    const Node& node = graph_.nodes[index];
    return !has_data_[index] || node.as<op::Seed>() || node.as<op::Broadcast>();
  }

  bool is_read_after(uint32_t index, int position) const {
    return position < last_ && homes_[index] == position && graph_.nodes[index].as<op::ReadSizes>();
  }

  // The later subgraphs must have been collected, since they say what this one has to give.
  void collect(int position) {
    Contents& contents = contents_[position];
    HashSet<uint32_t> seen;
    const auto need = [&](Ref value) {
      const bool is_parameter = value.node < graph_.parameter_count;
      if (is_parameter || (homes_[value.node] < position && !is_repeated(value.node))) {
        contents.inputs.insert(value);
        if (!is_parameter) contents_[homes_[value.node]].outputs.insert(value);
      } else if (seen.insert(value.node).second) {
        contents.nodes.push_back(value.node);
      }
    };
    if (position == last_) std::ranges::for_each(graph_.results, need);
    std::ranges::for_each(contents.outputs, need);
    for (const uint32_t reader : readers_) {
      if (is_read_after(reader, position)) need({reader, 0});
    }
    for (size_t next = 0; next < contents.nodes.size();)  // the list grows as we go
      std::ranges::for_each(graph_.nodes[contents.nodes[next++]].operands, need);
    std::ranges::sort(contents.nodes);
  }

  Subgraph build(int position) {
    const Contents& contents = contents_[position];
    Subgraph subgraph{.function = {whole_.name, static_cast<int>(is_used_.size())}};
    Function& function = subgraph.function;
    std::ranges::copy_if(whole_.guards, std::back_inserter(function.guards),
                         [&](const Guard& guard) { return position_of(guard) == position; });
    Builder builder(evaluator_, function.guards);
    std::map<Ref, Ref> parameters;
    HashMap<uint32_t, uint32_t> moved;
    const auto translate = [&](Ref old) {
      const auto parameter = parameters.find(old);
      return parameter != parameters.end() ? parameter->second : Ref{moved.at(old.node), old.result};
    };
    for (const Ref input : contents.inputs) {
      builder.set_node_name(graph_[input].name);
      parameters[input] = builder.parameter(graph_.type(input)).ref();
      function.parameter_names.push_back(graph_[input].name);
      subgraph.inputs.push_back(tensors_.at(input));
    }
    std::vector<Value> read;
    for (const uint32_t index : contents.nodes) {
      Node node = position == last_ ? std::move(graph_.nodes[index]) : graph_.nodes[index];
      std::ranges::transform(node.operands, node.operands.begin(), translate);
      builder.set_node_name(node.name);
      const auto* reader = node.as<op::ReadSizes>();
      if (!reader) {
        moved[index] = builder.adopt(std::move(node)).ref().node;
        continue;
      }
      read.push_back(flat(cast(Value(builder, node.operands[0]), DType::kI64)));
      for (int symbol = reader->first_symbol; symbol < reader->first_symbol + read.back().size(0).constant(); ++symbol)
        subgraph.reads.push_back(is_used_[symbol] ? symbol : Subgraph::kUnused);
    }

    std::vector<Value> results;
    if (position == last_) {
      for (const Ref result : graph_.results) results.emplace_back(builder, translate(result));
      function.result_names = whole_.result_names;
    } else {
      for (const Ref output : contents.outputs) {
        results.emplace_back(builder, translate(output));
        function.result_names.push_back(graph_[output].name);
        tensors_.emplace(output, tensors_.size());
      }
      results.push_back(concat(read, 0));
      function.result_names.emplace_back("sizes");
    }
    function.body = std::move(builder).finish(results);
    subgraph.uses_symbol = symbols_in(function);
    return subgraph;
  }

  std::vector<bool> symbols_in(const Function& function) const {
    std::vector<bool> is_found(function.symbol_count, last_ == 0);
    if (last_ == 0) return is_found;
    const auto mark = [&](const Size& size) { for_each_symbol(size, [&](int symbol) { is_found[symbol] = true; }); };
    for (const Node& node : function.body.nodes) for_each_size(node, mark);
    return is_found;
  }

  Function whole_;
  Graph& graph_;
  const Evaluator& evaluator_;
  std::vector<uint32_t> readers_;  // for each symbol that is read, its node
  std::vector<bool> is_used_;      // by symbol
  std::vector<int> earliest_;      // by node: the first subgraph that could hold it
  std::vector<int> homes_;         // by node: the first subgraph that needs it
  std::vector<bool> has_data_;     // by node: whether it depends on more than constants and sizes
  int last_ = 0;
  std::vector<Contents> contents_;
  std::map<Ref, size_t> tensors_;
};

}  // namespace

std::vector<Subgraph> cut_at_reads(Function function, const Evaluator& evaluator, bool keeps_parameters) {
  return Cutter(std::move(function), evaluator, keeps_parameters).cut();
}

}  // namespace pumice::passes
