// pumice._native's Generator and TokenStream.
#include "python/generation.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "pumice/generate.hpp"
#include "python/interpreter.hpp"

namespace pumice::python {
namespace {

Generator load_generator(const nb::bytes& encoded, const std::optional<Device>& device, Precision precision,
                         Quantization quantize, std::optional<int64_t> context, int64_t max_streams,
                         std::optional<int64_t> cache_tokens, std::optional<int64_t> gpu_layers) {
  const std::string path(encoded.c_str(), encoded.size());
  const WithoutGil unlocked;
  return Generator(path, {device, precision, quantize, context, max_streams, cache_tokens, gpu_layers});
}

TokenStream start(const Generator& generator, const std::vector<int32_t>& prompt, std::optional<int64_t> max_tokens,
                  double repetition_penalty, double temperature, int64_t top_k, double top_p, double min_p,
                  std::optional<uint64_t> seed, const std::vector<int32_t>& stop_tokens) {
  return generator.start(prompt,
                         {max_tokens, {repetition_penalty, temperature, top_k, top_p, min_p, seed}, stop_tokens});
}

nb::dict stats_of(const Generator& generator) {
  const GeneratorStats stats = generator.stats();
  nb::dict result;
  result["running_streams"] = stats.running_streams;
  result["waiting_streams"] = stats.waiting_streams;
  result["cache_tokens"] = stats.cache_tokens;
  result["used_cache_tokens"] = stats.used_cache_tokens;
  result["layers"] = stats.layers;
  result["gpu_layers"] = stats.gpu_layers;
  result["steps"] = stats.steps;
  result["prompt_tokens"] = stats.prompt_tokens;
  result["cached_tokens"] = stats.cached_tokens;
  result["generated_tokens"] = stats.generated_tokens;
  result["preemptions"] = stats.preemptions;
  result["recordings"] = stats.recordings;
  return result;
}

nb::object finish_reason_of(const TokenStream& stream) {
  constexpr std::array kNames{"stop", "length", "cancelled"};  // by FinishReason
  const std::optional<FinishReason> reason = stream.finish_reason();
  return reason ? nb::object(nb::str(kNames[static_cast<size_t>(*reason)])) : nb::none();
}

}  // namespace

// The methods that never wait keep the GIL, so a signal handler may call them too.
void bind_generation(nb::module_& module) {
  using ReleasesGil = nb::call_guard<WithoutGil>;
  nb::class_<TokenStream>(module, "TokenStream")
      .def(
          "next", [](const TokenStream& self) { return self.next(); }, ReleasesGil())
      .def("close", &TokenStream::close)
      .def("finish_reason", &finish_reason_of)
      .def("cached_tokens", &TokenStream::cached_tokens);
  nb::class_<Generator>(module, "Generator")
      .def("start", &start, nb::arg("prompt"), nb::arg("max_tokens").none(), nb::arg("repetition_penalty"),
           nb::arg("temperature"), nb::arg("top_k"), nb::arg("top_p"), nb::arg("min_p"), nb::arg("seed").none(),
           nb::arg("stop_tokens"))
      .def(
          "warm_up", [](const Generator& self) { self.warm_up(); }, ReleasesGil())
      .def("device", &Generator::device)
      .def("context", &Generator::context)
      .def("vocabulary_size", &Generator::vocabulary_size)
      .def("max_streams", &Generator::max_streams)
      .def("stats", &stats_of);
  module.def("load_generator", &load_generator, nb::arg("path"), nb::arg("device").none(), nb::arg("precision"),
             nb::arg("quantize"), nb::arg("context").none(), nb::arg("max_streams"), nb::arg("cache_tokens").none(),
             nb::arg("gpu_layers").none());
}

}  // namespace pumice::python
