// What each subcommand does. They print to standard output, and throw on failure.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/media.hpp"
#include "formats/tensors/tensor.hpp"
#include "pumice/model.hpp"

namespace pumice::cli {

struct Arguments {
  std::string model;
  std::string device;  ///< Empty for the default.
  LoadOptions load;
  std::string weights_file;
  std::vector<formats::Tensor> weights;  ///< What `load` borrows.
  std::vector<std::string> inputs;       ///< Each NAME=VALUE or VALUE, which is a file or a literal.
  std::map<std::string, std::vector<int64_t>> shapes;
  MediaOptions media;
  std::string output;
  std::string reference = "cpu";
  std::optional<double> tolerance;
  std::vector<std::string> families;  ///< Of kernels, for checking a device.
  std::string emit = "module";
  std::string name;     ///< That emitted functions start with, or that a jar has its model under.
  std::string runtime;  ///< A jar of Pumice.
  std::string picture;
  std::string csv;
  std::string trace;
  int runs = 50;
  int top = 10;
  int candidates = TuneOptions().candidates;
  bool json = false;
  bool dump = false;
};

struct Inputs;

Device open_device(const Arguments& arguments);
Model load_model(const Arguments& arguments, const Device& device);
/// Writes what `emit` names, and gives the files. If that needs inputs, they are left in `inputs`.
std::vector<std::filesystem::path> write_model(const Model& model, const Arguments& arguments, Inputs& inputs);
void draw(const Model& model, const Arguments& arguments, Inputs& inputs);
/// Prints a JSON object, with what it should say of the inputs added.
void print_with_inputs(const std::string& object, const Inputs& inputs);

void list_devices(const Arguments& arguments);
void inspect(const Arguments& arguments);
void run(const Arguments& arguments);
void bench(const Arguments& arguments);
void profile(const Arguments& arguments);
void tune(const Arguments& arguments);
void compile(const Arguments& arguments);
void check(const Arguments& arguments);
void check_device(const Arguments& arguments);

}  // namespace pumice::cli
