// The subcommand that writes a model out: to ship it, or to show one of its stages.
#include <algorithm>
#include <cctype>

#include "base/check.hpp"
#include "base/files.hpp"
#include "base/replace_file.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/drawing.hpp"
#include "cli/embedding.hpp"
#include "cli/inputs.hpp"
#include "cli/jar.hpp"
#include "cli/outputs.hpp"

namespace pumice::cli {
namespace {

namespace fs = std::filesystem;
using Shapes = std::vector<std::vector<int64_t>>;
using Paths = std::vector<fs::path>;

/// What `show` makes of the model for the shapes of its inputs.
auto for_input_shapes(const Model& model, const Arguments& arguments, Inputs& inputs, const auto& show) {
  inputs = all_inputs(model, arguments);
  Shapes shapes;
  for (const TensorInfo& input : model.inputs()) {
    const auto is_it = [&](const PreparedInput& prepared) { return prepared.tensor.name == input.name; };
    shapes.push_back(std::ranges::find_if(inputs.prepared, is_it)->tensor.shape);
  }
  return inputs.in_first_call([&] { return show(shapes); });
}

bool names_a_call(const Arguments& arguments) { return !arguments.inputs.empty() || !arguments.shapes.empty(); }

// Some models are compiled only when they are called. A clone leaves the state alone, and shares what is compiled.
void rehearse(const Model& model, const Arguments& arguments, Inputs& inputs) {
  inputs = all_inputs(model, arguments);
  inputs.in_first_call([&] { model.clone().run(inputs.views()); });
}

void require_compiled(const Model& model, const Arguments& arguments, Inputs& inputs) {
  if (names_a_call(arguments) || diagnostics::text_of(model).empty()) rehearse(model, arguments, inputs);
}

// By default in the current folder, and named after the model.
fs::path destination(const Model& model, const Arguments& arguments, std::string_view prefix, std::string_view suffix) {
  const fs::path source(arguments.model);
  const bool is_folder = fs::is_directory(os::openable(source));
  const std::string stem = (is_folder ? os::resolve(source).filename() : source.stem()).string();
  const fs::path path = arguments.output.empty() ? fmt::format("{}{}{}", prefix, stem, suffix) : arguments.output;
  require_writable({path}, model, arguments);
  return path;
}

Paths write_text(const Model& model, const Arguments& arguments, const Inputs& inputs, const std::string& text) {
  if (arguments.output.empty()) {
    fmt::print("{}", text);
    if (!inputs.made_up.empty()) fmt::print("// {}\n", printable(inputs.made_up_note()));
    return {};
  }
  replace_file(destination(model, arguments, "", ""), text);
  return {arguments.output};
}

Paths write_kernels(const Model& model, const Arguments& arguments, Inputs& inputs, Target::Kind kind,
                    std::string_view extension) {
  const std::vector<diagnostics::KernelCode> kernels = for_input_shapes(
      model, arguments, inputs, [&](const Shapes& shapes) { return diagnostics::kernels_of(model, shapes, kind); });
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

Paths write_model(const Model& model, const Arguments& arguments, Inputs& inputs) {
  const std::string& form = arguments.emit;
  require<InputError>(arguments.runtime.empty() || form == "jar", "--runtime is only for --emit jar");
  if (form == "spirv") return write_kernels(model, arguments, inputs, Target::Kind::kVulkan, "spv");
  if (form == "opencl") return write_kernels(model, arguments, inputs, Target::Kind::kOpenCl, "cl");
  if (form == "stablehlo") {
    const auto show = [&](const Shapes& shapes) { return diagnostics::stablehlo_of(model, shapes); };
    return write_text(model, arguments, inputs, for_input_shapes(model, arguments, inputs, show));
  }
  if (form == "ir" || form == "dot") {
    require_compiled(model, arguments, inputs);
    return write_text(model, arguments, inputs,
                      form == "ir" ? printable(diagnostics::text_of(model), Newlines::kKeep)
                                   : to_dot(diagnostics::diagram_of(model)));
  }
  if (names_a_call(arguments)) rehearse(model, arguments, inputs);
  if (form == "module") {
    const fs::path path = destination(model, arguments, "", ".pumice");
    model.save(path);
    return {path};
  }
  if (form == "jar") {
    const fs::path path = destination(model, arguments, "", ".jar");
    write_jar(model, path, arguments.name, os::to_path(arguments.runtime));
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

void draw(const Model& model, const Arguments& arguments, Inputs& inputs) {
  require<InputError>(fs::path(arguments.picture).extension() == ".svg", "the picture is SVG, so {:?} must end in .svg",
                      arguments.picture);
  require_writable({arguments.picture}, model, arguments);
  require_compiled(model, arguments, inputs);
  replace_file(arguments.picture, to_svg(diagnostics::diagram_of(model)));
}

}  // namespace pumice::cli
