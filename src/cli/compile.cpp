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
#include "cli/outputs.hpp"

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
  if (!arguments.inputs.empty() || diagnostics::text_of(model).empty()) rehearse(model, arguments);
}

// By default in the current folder, and named after the model.
fs::path destination(const Model& model, const Arguments& arguments, std::string_view prefix, std::string_view suffix) {
  const std::string stem = fs::path(arguments.model).stem();
  const fs::path path = arguments.output.empty() ? fmt::format("{}{}{}", prefix, stem, suffix) : arguments.output;
  require_writable({path}, model, arguments);
  return path;
}

Paths write_text(const Model& model, const Arguments& arguments, const std::string& text) {
  if (arguments.output.empty()) {
    fmt::print("{}", text);
    return {};
  }
  replace_file(destination(model, arguments, "", ""), text);
  return {arguments.output};
}

Paths write_kernels(const Model& model, const Arguments& arguments, Target::Kind kind, std::string_view extension) {
  const std::vector<diagnostics::KernelCode> kernels =
      diagnostics::kernels_of(model, input_shapes(model, arguments), kind);
  const fs::path folder = destination(model, arguments, "", fmt::format("-{}", arguments.emit));
  std::error_code error;
  fs::create_directories(folder, error);
  require<Error>(!error, "cannot create the folder {:?}: {}", folder.string(), error.message());
  Paths paths;
  for (const diagnostics::KernelCode& kernel : kernels) {
    std::string name = kernel.name;
    std::ranges::replace_if(name, [](unsigned char character) { return std::isalnum(character) == 0; }, '_');
    paths.push_back(folder / fmt::format("{:03}-{:.60}.{}", paths.size(), name, extension));
  }
  require_writable(paths, model, arguments);
  for (size_t index = 0; index < paths.size(); ++index) replace_file(paths[index], kernels[index].code);
  return paths;
}

}  // namespace

Paths write_model(const Model& model, const Arguments& arguments) {
  const std::string& form = arguments.emit;
  if (form == "spirv") return write_kernels(model, arguments, Target::Kind::kVulkan, "spv");
  if (form == "opencl") return write_kernels(model, arguments, Target::Kind::kOpenCl, "cl");
  if (form == "stablehlo")
    return write_text(model, arguments, diagnostics::stablehlo_of(model, input_shapes(model, arguments)));
  if (form == "ir" || form == "dot") {
    require_compiled(model, arguments);
    return write_text(model, arguments,
                      form == "ir" ? printable(diagnostics::text_of(model), Newlines::kKeep)
                                   : to_dot(diagnostics::diagram_of(model)));
  }
  if (!arguments.inputs.empty()) rehearse(model, arguments);
  if (form == "module") {
    const fs::path path = destination(model, arguments, "", ".pumice");
    model.save(path);
    return {path};
  }
  const Binary kind = form == "obj" ? Binary::kObject : Binary::kLibrary;
  const fs::path path =
      form == "obj" ? destination(model, arguments, "", ".o") : destination(model, arguments, "lib", ".so");
  const Paths paths = {path, header_beside(path, kind)};
  require_writable(paths, model, arguments);
  embed(model, kind, path, arguments.name);
  return paths;
}

void draw(const Model& model, const Arguments& arguments) {
  require<InputError>(fs::path(arguments.picture).extension() == ".svg", "the picture is SVG, so {:?} must end in .svg",
                      arguments.picture);
  require_writable({arguments.picture}, model, arguments);
  require_compiled(model, arguments);
  replace_file(arguments.picture, to_svg(diagnostics::diagram_of(model)));
}

}  // namespace pumice::cli
