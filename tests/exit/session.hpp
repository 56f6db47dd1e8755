// One of each of Pumice's objects, for the exit scenarios to hold and release.
#pragma once

#include <optional>
#include <pumice/pumice.hpp>
#include <stdexcept>
#include <string>
#include <vector>

/// The model, tests/models/echo.txtpb, gives back its input.
struct Session {
  static constexpr int64_t kRows = 32;
  static constexpr int64_t kColumns = 128;

  /// The device is not the shared one, so it is really closed when its last owner goes.
  Session(const std::string& model_path, const std::string& uri)
      : driver(pumice::get_driver(uri.substr(0, uri.find(':')))),
        device(driver->create_device_by_uri(uri)),
        model(pumice::load(model_path, {.device = device})),
        array(pumice::asarray(std::span<const float>(values), {kRows, kColumns}, *device)) {
    compute();
  }

  void compute() const {
    if (model->run({{"x", *array}}).at("y").to_vector<float>() != values) throw std::runtime_error("a wrong result");
  }

  /// Leaves work in flight.
  void start() {
    for (int call = 0; call < 3; ++call) array = (*model)({{"x", *array}}).at("y");
  }

  std::vector<float> values = std::vector<float>(kRows * kColumns, 2);
  std::optional<pumice::Driver> driver;
  std::optional<pumice::Device> device;
  std::optional<pumice::Model> model;
  std::optional<pumice::Array> array;
};
