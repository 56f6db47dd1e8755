// The command line: its options, its error messages and its exit status.
#include <CLI/CLI.hpp>

#include <charconv>
#include <cstdio>
#include <new>

#include "base/check.hpp"
#include "cli/commands.hpp"
#include "cli/inputs.hpp"
#include "cli/tensor_files.hpp"
#include "cli/text.hpp"
#include "pumice/log.hpp"

namespace pumice::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

void set_dimensions(const std::vector<std::string>& settings, LoadOptions& options) {
  for (const std::string& setting : settings) {
    const size_t equals = setting.rfind('=');
    const char* const last = setting.data() + setting.size();
    int64_t size = -1;
    const bool is_whole = equals != std::string::npos && std::from_chars(&setting[equals + 1], last, size).ptr == last;
    if (!is_whole || size < 0) throw CLI::ValidationError("--dim", "expected NAME=N, but got " + setting);
    options.dims[setting.substr(0, equals)] = size;
  }
}

CLI::App* add_command(CLI::App& app, const char* name, const char* summary, void (*command)(const Arguments&),
                      Arguments& arguments) {
  CLI::App* added = app.add_subcommand(name, summary)->callback([command, &arguments] { command(arguments); });
  added->add_flag("--json", arguments.json, "Print the report as JSON");
  return added;
}

CLI::App* with_model(CLI::App* command, Arguments& arguments) {
  command->add_option("model", arguments.model, "A module file, an ONNX file or StableHLO text")
      ->required()
      ->type_name("FILE");
  command->add_option("--device", arguments.device, "As `pumice devices` lists them; by default the best")
      ->type_name("URI");
  const auto set_precision = [&](const std::string& name) {
    arguments.load.precision = name == "f16" ? Precision::kF16 : (name == "bf16" ? Precision::kBF16 : Precision::kF32);
  };
  command->add_option_function<std::string>("--precision", set_precision, "By default the model's own types")
      ->check(CLI::IsMember({"f16", "bf16", "f32"}));
  const auto set_dims = [&](const std::vector<std::string>& settings) { set_dimensions(settings, arguments.load); };
  command->add_option_function<std::vector<std::string>>("--dim", set_dims, "Fix a named dimension")
      ->type_name("NAME=N")
      ->allow_extra_args(false);
  command->add_option("--function", arguments.load.function, "One of the model's functions; by default the first")
      ->type_name("NAME");
  const auto set_weights = [&](const std::string& path) {
    arguments.weights_file = path;
    arguments.weights = read_tensors(path);
    arguments.load.weights = as_inputs(arguments.weights);
  };
  command->add_option_function<std::string>("--weights", set_weights, "Fix the inputs that a .npz file names")
      ->type_name("FILE");
  return command;
}

CLI::App* with_inputs(CLI::App* command, Arguments& arguments) {
  command
      ->add_option("--input", arguments.inputs,
                   "A .npy, .npz or .pb file; without NAME, the next input or those it names")
      ->type_name("[NAME=]FILE")
      ->allow_extra_args(false);
  return with_model(command, arguments);
}

void add_instruments(CLI::App& app, Arguments& arguments) {
  const CLI::Validator positive = CLI::Range(1, 1'000'000).description("");
  CLI::App* profiling = with_inputs(
      add_command(app, "profile", "Show where a model's time goes, node by node", profile, arguments), arguments);
  profiling->add_option("--runs", arguments.runs, "How many runs to time")->check(positive)->capture_default_str();
  profiling->add_option("--top", arguments.top, "How many of the costliest nodes to list")
      ->check(positive)
      ->capture_default_str();
  profiling->add_option("--csv", arguments.csv, "Also write a row for each node")->type_name("FILE");
  profiling->add_option("--trace", arguments.trace, "Also write a trace that Perfetto opens")->type_name("FILE");
  with_inputs(
      add_command(app, "tune", "Time candidate kernels, and store the winners for later loads", tune, arguments),
      arguments)
      ->add_option("--candidates", arguments.candidates, "The most to try for a step")
      ->check(positive)
      ->capture_default_str();
}

void add_compile(CLI::App& app, Arguments& arguments) {
  CLI::App* compiling = with_inputs(
      add_command(app, "compile", "Write a model as a module file, as code to link, or at one of its stages", compile,
                  arguments),
      arguments);
  compiling->add_option("-o,--output", arguments.output, "The file, or for spirv and opencl the folder")
      ->type_name("PATH");
  compiling->add_option("--emit", arguments.emit, "What to write")
      ->check(CLI::IsMember({"module", "obj", "lib", "ir", "stablehlo", "spirv", "opencl", "dot"}))
      ->capture_default_str();
  compiling->add_option("--name", arguments.name, "What the functions of obj and lib start with")->type_name("NAME");
  using Words = std::vector<std::string>;
  const auto set_outputs = [&](const Words& names) { arguments.load.outputs = names; };
  compiling->add_option_function<Words>("--keep", set_outputs, "Keep this output, and drop those that are not named")
      ->type_name("OUTPUT")
      ->allow_extra_args(false);
  const auto set_state = [&](const Words& links) {
    for (const std::string& link : links) {
      const size_t equals = link.find('=');
      if (equals == std::string::npos) throw CLI::ValidationError("--state", "expected OUTPUT=INPUT, but got " + link);
      arguments.load.state[link.substr(0, equals)] = link.substr(equals + 1);
    }
  };
  compiling
      ->add_option_function<Words>("--state", set_state, "Keep an output on the device, as this input of the next call")
      ->type_name("OUTPUT=INPUT")
      ->allow_extra_args(false);
}

int parse_and_run(int count, char** words) {
  Arguments arguments;
  CLI::App app("Runs trained models on any GPU through Vulkan or OpenCL, and on the CPU.", "pumice");
  app.set_version_flag("--version", "pumice " PUMICE_VERSION);
  app.require_subcommand(0, 1);
  add_command(app, "devices", "List the devices of this machine", list_devices, arguments);
  CLI::App* inspecting = with_model(
      add_command(app, "inspect", "Compile a model, and show its inputs and outputs", inspect, arguments), arguments);
  inspecting->add_option("--draw", arguments.picture, "Also draw the fused graph, as SVG")->type_name("FILE");
  inspecting->add_flag("--dump", arguments.dump)->group("");
  with_inputs(add_command(app, "run", "Run a model once, and show its results", run, arguments), arguments)
      ->add_option("--output", arguments.output, "Write the results to a .npz file, or a single one to a .npy file")
      ->type_name("FILE");
  with_inputs(add_command(app, "bench", "Time a model, making up the inputs that are not given", bench, arguments),
              arguments)
      ->add_option("--runs", arguments.runs, "How many runs to time")
      ->check(CLI::Range(1, 100'000'000).description(""))
      ->capture_default_str();
  CLI::App* checking = with_inputs(
      add_command(app, "check", "Name the first node whose results part from the CPU's", check, arguments), arguments);
  checking->add_option("--reference", arguments.reference, "The device to compare with")
      ->type_name("URI")
      ->capture_default_str();
  checking->add_option("--tolerance", arguments.tolerance, "On the relative L2 error; by default as suits the types")
      ->check(CLI::NonNegativeNumber.description(""));
  add_instruments(app, arguments);
  add_compile(app, arguments);
  try {
    app.parse(count, words);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kWrongUsage;
  }
  require<Error>(std::fflush(stdout) == 0, "cannot write to standard output");
  return 0;
}

void print_message(std::string_view kind, std::string_view text) {
  fmt::print(stderr, "{}: {}\n", kind, printable(text, Newlines::kKeep));
}

const char* kind_of(const std::exception& error) {
  if (dynamic_cast<const ModelError*>(&error) != nullptr) return "ModelError";
  if (dynamic_cast<const InputError*>(&error) != nullptr) return "InputError";
  if (dynamic_cast<const UnsupportedError*>(&error) != nullptr) return "UnsupportedError";
  if (dynamic_cast<const DeviceError*>(&error) != nullptr) return "DeviceError";
  return "Error";
}

}  // namespace
}  // namespace pumice::cli

int main(int count, char** words) {
  using namespace pumice::cli;
  pumice::set_log_callback([](pumice::LogLevel, std::string_view text) { print_message("Warning", text); });
  try {
    return parse_and_run(count, words);
  } catch (const std::bad_alloc&) {
    print_message("Error", "out of memory");
  } catch (const std::exception& error) {
    print_message(kind_of(error), error.what());
  }
  return kFailure;
}
