// The command line: its options, its error messages and its exit status.
#include <CLI/CLI.hpp>

#include <charconv>
#include <cmath>
#include <cstdio>
#include <new>

#include "base/check.hpp"
#include "cli/commands.hpp"
#include "cli/inputs.hpp"
#include "cli/literals.hpp"
#include "cli/progress.hpp"
#include "cli/tensor_files.hpp"
#include "cli/text.hpp"
#include "diagnostics/listening.hpp"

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
  command->add_option("model", arguments.model, "A module, ONNX, StableHLO or GGUF file, or a language model's folder")
      ->required()
      ->type_name("FILE");
  command->add_option("--device", arguments.device, "As `pumice devices` lists them; by default the best")
      ->type_name("URI");
  const auto set_precision = [&](const std::string& name) {
    arguments.load.precision = name == "f16" ? Precision::kF16 : (name == "bf16" ? Precision::kBF16 : Precision::kF32);
  };
  command->add_option_function<std::string>("--precision", set_precision, "By default the model's own types")
      ->check(CLI::IsMember({"f16", "bf16", "f32"}));
  const auto set_quantize = [&](const std::string& name) {
    arguments.load.quantize = name == "q4" ? Quantization::kQ4 : Quantization::kQ8;
  };
  command->add_option_function<std::string>("--quantize", set_quantize, "Pack a language model's float weights")
      ->check(CLI::IsMember({"q4", "q8"}));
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

/// A list of finite numbers. Throws the error for wrong usage, which says that `option` takes `form`.
std::vector<double> parse_numbers(std::string_view text, DType dtype, const char* option, std::string_view form) try {
  const formats::Tensor tensor = parse_literal(text, dtype);
  std::vector<double> numbers;
  for (size_t index = 0; index < tensor.size(); ++index) numbers.push_back(tensor.at(index).real());
  require<InputError>(std::ranges::all_of(numbers, [](double number) { return std::isfinite(number); }),
                      "a number is not finite");
  return numbers;
} catch (const InputError& error) {
  throw CLI::ValidationError(option, fmt::format("expected {}: {}", form, error.what()));
}

void set_shapes(const std::vector<std::string>& settings, Arguments& arguments) {
  for (const std::string& setting : settings) {
    const size_t equals = setting.rfind('=');
    if (equals == std::string::npos)
      throw CLI::ValidationError("--shape", "expected INPUT=N,N,..., but got " + setting);
    std::string sizes = setting.substr(equals + 1);
    std::ranges::replace(sizes, 'x', ',');
    const std::vector<double> shape = parse_numbers(sizes, DType::kU32, "--shape", "INPUT=N,N,...");
    arguments.shapes[setting.substr(0, equals)].assign(shape.begin(), shape.end());
  }
}

Range parse_range(const std::string& text) {
  std::string list = text;
  if (const size_t dots = list.find(".."); dots != std::string::npos) list.replace(dots, 2, ",");
  const std::vector<double> ends = parse_numbers(list, DType::kF64, "--scale", "LOW..HIGH");
  if (ends.size() != 2 || ends[0] == ends[1])
    throw CLI::ValidationError("--scale", "expected LOW..HIGH, as in 0..1, but got " + text);
  return {ends[0], ends[1]};
}

void add_media_options(CLI::App* command, MediaOptions& media) {
  const auto add = [&](const char* name, const char* form, const char* summary,
                       const std::function<void(const std::string&)>& set) {
    return command->add_option_function<std::string>(name, set, summary)->type_name(form)->group("Images and sounds");
  };
  add("--layout", "LETTERS", "The input's axes, such as NCHW, NHWC or NCT", [&](auto& text) { media.layout = text; });
  add("--fit", "HOW", "How a file takes the input's size", [&](auto& text) {
    media.fit = text;
  })->check(CLI::IsMember({"crop", "stretch", "pad"}));
  add("--scale", "LOW..HIGH", "What black and white, or a sound's full scale, become",
      [&](auto& text) { media.scale = parse_range(text); });
  add("--channels", "ORDER", "An image's channels", [&](auto& text) {
    media.channels = text;
  })->transform(CLI::IsMember({"rgb", "bgr", "rgba", "bgra", "grey", "gray"}, CLI::ignore_case));
  add("--mean", "N,N,N", "Is then taken from each channel; by default ImageNet's, unless --scale is given",
      [&](auto& text) { media.mean = parse_numbers(text, DType::kF64, "--mean", "a number for each channel"); });
  add("--std", "N,N,N", "And each channel is divided by this", [&](auto& text) {
    media.deviation = parse_numbers(text, DType::kF64, "--std", "a number for each channel");
    if (std::ranges::count(media.deviation, 0) > 0) throw CLI::ValidationError("--std", "it cannot be 0");
  });
  command->add_option("--rate", media.rate, "Resample a sound to this rate")
      ->type_name("HZ")
      ->check(CLI::Range(1'000, 1'000'000).description(""))
      ->group("Images and sounds");
}

CLI::App* with_inputs(CLI::App* command, Arguments& arguments) {
  command
      ->add_option("--input", arguments.inputs,
                   "A literal such as [1,2,3], an image, a sound, or a .npy, .npz or .pb file; without NAME, the next "
                   "input or those it names")
      ->type_name("[NAME=]VALUE")
      ->allow_extra_args(false);
  const auto set = [&](const std::vector<std::string>& settings) { set_shapes(settings, arguments); };
  command->add_option_function<std::vector<std::string>>("--shape", set, "Give the open sizes of an input")
      ->type_name("INPUT=N,N,...")
      ->allow_extra_args(false);
  with_model(command, arguments);
  add_media_options(command, arguments.media);
  return command;
}

/// The words after the program's name, last first, as CLI11 takes them. It would split a value in brackets into
/// several, unless each of its characters is doubled.
std::vector<std::string> escaped_words(int count, char** words) {
  std::vector<std::string> escaped;
  for (int index = count - 1; index > 0; --index) {
    const std::string_view word = words[index];
    const size_t value = word.starts_with("--") ? word.find('=') + 1 : 0;
    const bool is_list = word.substr(value).starts_with('[') && word.ends_with(']');
    std::string& text = escaped.emplace_back(word.substr(0, value));
    for (const char character : word.substr(value)) text.append(is_list ? 2 : 1, character);
  }
  return escaped;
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
      ->check(CLI::IsMember({"module", "obj", "lib", "jar", "ir", "stablehlo", "spirv", "opencl", "dot"}))
      ->capture_default_str();
  compiling
      ->add_option("--name", arguments.name, "What the functions of obj and lib start with, or a jar's model is called")
      ->type_name("NAME");
  compiling
      ->add_option("--runtime", arguments.runtime, "For jar: a jar of Pumice, whose platforms the new one then runs on")
      ->type_name("JAR");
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

void check_model_or_device(const Arguments& arguments) {
  arguments.model.empty() ? check_device(arguments) : check(arguments);
}

/// The options that it has so far then need a model, but for those that every check takes.
void make_model_optional(CLI::App* checking, Arguments& arguments) {
  CLI::Option* model = checking->get_option("model")->required(false)->check(
      [](const std::string& path) { return path.empty() ? "the name is empty" : ""; });
  for (CLI::Option* option : checking->get_options()) {
    const std::string name = option->get_name();
    if (option != model && name != "--device" && name != "--json" && name != "--help") option->needs(model);
  }
  checking->add_option("--only", arguments.families, "With no model: test this family of kernels alone")
      ->type_name("FAMILY")
      ->allow_extra_args(false)
      ->excludes(model);
}

/// The Python package's entry point takes these for itself. So this program runs one only where it stands alone.
void add_python_command(CLI::App& app, const char* name, const char* summary) {
  CLI::App* added = app.add_subcommand(name, summary)->prefix_command();
  added->set_help_flag();
  added->callback([name] {
    fail<UnsupportedError>(
        "`pumice {0}` is part of the Python package. Run pip install \"pumice[text]\", and then "
        "python -m pumice {0}",
        name);
  });
}

int parse_and_run(int count, char** words) {
  Arguments arguments;
  CLI::App app("Runs trained models on any GPU through Vulkan or OpenCL, and on the CPU.", "pumice");
  app.allow_windows_style_options(false);  // or a path that starts with a slash would be an option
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
      add_command(app, "check", "Test a device, or name the first node of a model whose results part from the CPU's",
                  check_model_or_device, arguments),
      arguments);
  make_model_optional(checking, arguments);
  checking->add_option("--reference", arguments.reference, "The device to compare with")
      ->type_name("URI")
      ->capture_default_str();
  checking->add_option("--tolerance", arguments.tolerance, "On the relative L2 error; by default as suits the types")
      ->check(CLI::NonNegativeNumber.description(""));
  add_instruments(app, arguments);
  add_compile(app, arguments);
  add_python_command(app, "chat", "Talk with a language model");
  add_python_command(app, "serve", "Serve a language model with OpenAI's API");
  try {
    app.parse(escaped_words(count, words));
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
  Progress::print(fmt::format("{}: {}\n", kind, printable(text, Newlines::kKeep)));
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
  pumice::diagnostics::listen([](pumice::LogLevel, std::string_view text) { print_message("Warning", text); },
                              Progress::note_phase);
  try {
    return parse_and_run(count, words);
  } catch (const std::bad_alloc&) {
    print_message("Error", "out of memory");
  } catch (const std::exception& error) {
    print_message(kind_of(error), error.what());
  }
  return kFailure;
}
