// Reading a file of MLIR text: its module, functions, aliases and resources.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/attributes.hpp"
#include "formats/stablehlo/operations.hpp"

namespace pumice::stablehlo {
namespace {

std::string name_in(const Attribute& attributes) {
  for (const std::string_view key : {"pumice.name", "jax.arg_info", "jax.result_info"}) {
    if (const Attribute* name = attributes.find(key)) return name->word;
  }
  return "";
}

class ModuleReader {
 public:
  explicit ModuleReader(std::string_view text) : scanner_(text) {}

  ModuleDef read() && {
    while (!scanner_.is_at_end()) read_item();
    if (module_.functions.empty()) scanner_.expected("a function");
    for (FunctionDef& function : module_.functions) {
      for (std::string& name : function.argument_names) resolve(name);
      if (function.body) resolve_labels(*function.body);
    }
    return std::move(module_);
  }

 private:
  void read_item() {
    if (scanner_.accept("{-#")) {
      read_resources("#-}");
    } else if (scanner_.peek() == '#') {
      std::string name = '#' + scanner_.name_after('#');
      scanner_.expect("=");
      const size_t start = scanner_.offset();
      std::string location = read_location(scanner_);
      if (scanner_.offset() == start) read_attribute(scanner_);
      locations_[std::move(name)] = std::move(location);
    } else {
      read_definition();
      read_location(scanner_);
    }
  }

  void read_definition() {
    const Position position = scanner_.position();
    if (scanner_.accept_word("module") || scanner_.accept_word("builtin.module")) {
      if (scanner_.peek() == '@') scanner_.name_after('@');
      if (scanner_.accept_word("attributes")) read_attribute(scanner_);
      read_items();
    } else if (scanner_.accept("\"builtin.module\"")) {
      read_generic([&] { read_items(); });
    } else if (scanner_.accept_word("func.func")) {
      add(read_function(position));
    } else if (scanner_.accept("\"func.func\"")) {
      add(read_generic_function(position));
    } else if (scanner_.accept_word("sdy.mesh")) {  // on one device, sharding means nothing
      scanner_.name_after('@');
      scanner_.expect("=");
      scanner_.skip_brackets();
      if (scanner_.peek() == '{') scanner_.skip_brackets();
    } else if (scanner_.accept("\"sdy.mesh\"")) {
      read_generic([] {});
    } else {
      scanner_.expected("a module or a function");
    }
  }

  void read_items() {
    const Scanner::Level level(scanner_);
    scanner_.expect("{");
    while (!scanner_.accept("}")) read_item();
  }

  // What follows the name of a definition, which has no operands or results. Gives its attributes.
  Attribute read_generic(const std::function<void()>& read_region) {
    Attribute attributes;
    scanner_.expect("()");
    if (scanner_.accept("<{")) {
      read_entries(scanner_, "}", attributes);
      scanner_.expect(">");
    }
    if (scanner_.accept("(")) scanner_.list(")", read_region);
    if (scanner_.accept("{")) read_entries(scanner_, "}", attributes);
    for (const std::string_view mark : {":", "()", "->", "()"}) scanner_.expect(mark);
    return attributes;
  }

  static void name_arguments(FunctionDef& function, const BodyReader::Declarations& arguments) {
    for (const BodyReader::Declaration& argument : arguments) {
      std::string name = name_in(argument.attributes);
      if (name.empty()) name = argument.location;
      // A name that a person chose, and not a printer.
      if (name.empty() && !argument.name.starts_with("arg") && argument.name.find_first_not_of("0123456789") == 0)
        name = argument.name;
      function.argument_names.push_back(std::move(name));
      function.is_donated.push_back(argument.attributes.find("tf.aliasing_output") ||
                                    argument.attributes.find("jax.buffer_donor"));
    }
  }

  FunctionDef read_function(Position position) {
    FunctionDef function{.position = position};
    function.is_public =
        scanner_.accept_word("public") || !(scanner_.accept_word("private") || scanner_.accept_word("nested"));
    function.name = scanner_.name_after('@');
    BodyReader reader(scanner_, function.types);
    BodyReader::Declarations arguments = reader.read_declarations();
    BodyReader::Declarations results;
    if (scanner_.accept("->"))
      results =
          scanner_.peek() == '(' ? reader.read_declarations() : BodyReader::Declarations{{.type = read_type(scanner_)}};
    for (const BodyReader::Declaration& result : results) function.result_names.push_back(name_in(result.attributes));
    if (scanner_.accept_word("attributes")) read_attribute(scanner_);
    if (scanner_.peek() != '{') return function;

    const Region& body = function.body.emplace(reader.read_region(arguments));
    name_arguments(function, arguments);
    require<ModelError>(body.results.size() == results.size(), "{}: the function declares {} results, but returns {}",
                        position, results.size(), body.results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      const Type& returned = function.types[body.results[i]];
      require<ModelError>(are_compatible(returned, results[i].type), "{}: result {} is declared as {}, but is {}",
                          position, i, results[i].type, returned);
    }
    return function;
  }

  FunctionDef read_generic_function(Position position) {
    FunctionDef function{.position = position};
    BodyReader::Declarations arguments;
    const Attribute attributes = read_generic([&] {
      arguments.clear();
      const size_t start = scanner_.offset();
      if (scanner_.accept("{") && scanner_.accept("}")) return;
      scanner_.seek(start);
      function.body = BodyReader(scanner_, function.types).read_region(arguments);
    });
    const auto entry = [&](std::string_view key) { return attributes.find(key) ? *attributes.find(key) : Attribute(); };
    function.name = entry("sym_name").word;
    function.is_public = entry("sym_visibility").word.empty() || entry("sym_visibility").word == "public";
    std::vector<Attribute> notes = entry("arg_attrs").items;
    for (size_t i = 0; i < std::min(notes.size(), arguments.size()); ++i) arguments[i].attributes = notes[i];
    notes = entry("res_attrs").items;
    notes.resize(function.body ? function.body->results.size() : 0);
    std::ranges::transform(notes, std::back_inserter(function.result_names), name_in);
    if (function.body) name_arguments(function, arguments);
    return function;
  }

  void add(FunctionDef function) {
    require<ModelError>(module_.function_by_name.emplace(function.name, module_.functions.size()).second,
                        "{}: the function {:?} is defined twice", function.position, function.name);
    module_.functions.push_back(std::move(function));
  }

  // Groups within groups, down to blobs that start with four bytes that say their alignment.
  void read_resources(std::string_view close) {
    const Scanner::Level level(scanner_);
    scanner_.list(close, [&] {
      const std::string name = scanner_.peek() == '"' ? scanner_.string() : std::string(scanner_.word());
      scanner_.expect(":");
      if (scanner_.accept("{")) return read_resources("}");
      const size_t start = scanner_.offset();
      const bool is_blob = scanner_.accept("\"0x");
      scanner_.seek(start);
      if (!is_blob) return static_cast<void>(read_attribute(scanner_));
      const auto blob = std::make_shared<const std::vector<std::byte>>(scanner_.hexadecimal_string());
      const auto bytes = std::span(*blob).subspan(std::min<size_t>(4, blob->size()));
      module_.resources.insert_or_assign(name, Literal(DType::kU8, {std::ssize(bytes)}, bytes, blob));
    });
  }

  void resolve(std::string& label) const {
    for (int hops = 0; hops < kMaxNesting && label.starts_with('#'); ++hops) {
      const auto alias = locations_.find(label);
      if (alias == locations_.end()) return;
      label = alias->second;
    }
  }

  void resolve_labels(Region& region) const {
    for (Operation& operation : region.operations) {
      resolve(operation.label);
      for (Region& inner : operation.regions) resolve_labels(inner);
    }
  }

  Scanner scanner_;
  ModuleDef module_;
  std::map<std::string, std::string> locations_;
};

}  // namespace

ModuleDef parse(std::string_view text) { return ModuleReader(text).read(); }

}  // namespace pumice::stablehlo
