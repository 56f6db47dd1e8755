// The subcommand that writes a model out: to ship it, or to show one of its stages.
#include <algorithm>
#include <cctype>

#include "base/check.hpp"
#include "base/replace_file.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/drawing.hpp"
#include "cli/embedding.hpp"
#include "cli/inputs.hpp"

namespace pumice::cli {
namespace {

namespace fs = std::filesystem;
using Shapes = std::vector<std::vector<int64_t>>;
using Paths = std::vector<fs::path>;

Shapes input_shapes(const Model& model, const Arguments& arguments) {
  const std::vector<formats::Tensor> tensors = all_inputs(model, arguments.inputs);
  Shapes shapes;
  for (const TensorInfo& input : model.inputs())
    shapes.push_back(std::ranges::find(tensors, input.name, &formats::Tensor::name)->shape);
  return shapes;
}

// Some models are compiled only when they are called. A clone leaves the state alone, and shares what is compiled.
void rehearse(const Model& model, const Arguments& arguments) {
  model.clone().run(as_inputs(all_inputs(model, arguments.inputs)));
}

void require_compiled(const Model& model, const Arguments& arguments) {
  if (!arguments.inputs.empty() || runtime::text_of(model).empty()) rehearse(model, arguments);
}

// By default in the current folder, and named after the model.
fs::path destination(const Arguments& arguments, std::string_view prefix, std::string_view suffix) {
  const std::string stem = fs::path(arguments.model).stem();
  const fs::path path = arguments.output.empty() ? fmt::format("{}{}{}", prefix, stem, suffix) : arguments.output;
  std::error_code absent;
  require<InputError>(
      !fs::equivalent(path, arguments.model, absent) || (path.extension() == ".pumice" && suffix == ".pumice"),
      "{:?} is the model itself; name another file with -o", path.string());
  return path;
}

Paths write_text(const Arguments& arguments, const std::string& text) {
  if (arguments.output.empty()) {
    fmt::print("{}", text);
    return {};
  }
  replace_file(destination(arguments, "", ""), text);
  return {arguments.output};
}

Paths write_kernels(const Model& model, const Arguments& arguments, Target::Kind kind, std::string_view extension) {
  const std::vector<runtime::KernelCode> kernels = runtime::kernels_of(model, input_shapes(model, arguments), kind);
  const fs::path folder = destination(arguments, "", fmt::format("-{}", arguments.emit));
  std::error_code error;
  fs::create_directories(folder, error);
  require<Error>(!error, "cannot create the folder {:?}: {}", folder.string(), error.message());
  Paths paths;
  for (auto [name, code] : kernels) {
    std::ranges::replace_if(name, [](unsigned char character) { return std::isalnum(character) == 0; }, '_');
    paths.push_back(folder / fmt::format("{:03}-{:.60}.{}", paths.size(), name, extension));
    replace_file(paths.back(), code);
  }
  return paths;
}

}  // namespace

Paths write_model(const Model& model, const Arguments& arguments) {
  const std::string& form = arguments.emit;
  if (form == "spirv") return write_kernels(model, arguments, Target::Kind::kVulkan, "spv");
  if (form == "opencl") return write_kernels(model, arguments, Target::Kind::kOpenCl, "cl");
  if (form == "stablehlo") return write_text(arguments, model.mlir(input_shapes(model, arguments)));
  if (form == "ir" || form == "dot") {
    require_compiled(model, arguments);
    return write_text(arguments, form == "ir" ? printable(runtime::text_of(model), Newlines::kKeep)
                                              : to_dot(runtime::diagram_of(model)));
  }
  if (!arguments.inputs.empty()) rehearse(model, arguments);
  if (form == "module") {
    const fs::path path = destination(arguments, "", ".pumice");
    model.save(path);
    return {path};
  }
  const fs::path path = form == "obj" ? destination(arguments, "", ".o") : destination(arguments, "lib", ".so");
  return {path, embed(model, form == "obj" ? Binary::kObject : Binary::kLibrary, path, arguments.name)};
}

void draw(const Model& model, const Arguments& arguments) {
  require<InputError>(fs::path(arguments.picture).extension() == ".svg", "the picture is SVG, so {:?} must end in .svg",
                      arguments.picture);
  require_compiled(model, arguments);
  replace_file(arguments.picture, to_svg(runtime::diagram_of(model)));
}

}  // namespace pumice::cli
