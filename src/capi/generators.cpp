// The C interface's generators, and their streams of tokens.
#include "base/files.hpp"
#include "capi/handles.hpp"

using namespace pumice;
using namespace pumice::capi;

// NOLINTBEGIN(readability-identifier-naming): the names are C's
struct pumice_generator {
  Generator generator;
};
struct pumice_stream {
  TokenStream stream;
};
struct pumice_stream_options {
  StreamOptions options;
};
// NOLINTEND(readability-identifier-naming)

namespace {

GeneratorOptions& generation(pumice_options* options) { return given(options, "options")->generation; }
StreamOptions& settings(pumice_stream_options* options) { return given(options, "options")->options; }
const Generator& generator_of(const pumice_generator* generator) { return given(generator, "generator")->generator; }
const TokenStream& stream_of(const pumice_stream* stream) { return given(stream, "stream")->stream; }
std::stop_token stop_of(const pumice_token* token) {
  return token != nullptr ? token->source.get_token() : std::stop_token();
}

}  // namespace

pumice_status pumice_options_set_context(pumice_options* options, int64_t tokens) {
  return attempt([&] { generation(options).context = tokens; });
}

pumice_status pumice_options_set_max_streams(pumice_options* options, int64_t streams) {
  return attempt([&] { generation(options).max_streams = streams; });
}

pumice_status pumice_options_set_cache_tokens(pumice_options* options, int64_t tokens) {
  return attempt([&] { generation(options).cache_tokens = tokens; });
}

pumice_status pumice_options_set_gpu_layers(pumice_options* options, int64_t layers) {
  return attempt([&] { generation(options).gpu_layers = layers; });
}

pumice_status pumice_generator_load(const char* path, const pumice_options* options, pumice_generator** generator) {
  return create(generator, [&] {
    const pumice_options all = options != nullptr ? *options : pumice_options();
    const LoadOptions& load = all.options;
    require<InputError>(load.dims.empty() && load.max_dims.empty() && !load.outputs && load.state.empty(),
                        "a generator has no dimensions, outputs or state to choose");
    GeneratorOptions chosen = all.generation;
    std::tie(chosen.device, chosen.precision, chosen.quantize, chosen.stop) =
        std::tie(load.device, load.precision, load.quantize, load.stop);
    return Generator(os::to_path(given(path, "path")), chosen);
  });
}

pumice_status pumice_generator_describe(const pumice_generator* generator, pumice_generator_info* info) {
  return attempt([&] {
    const Generator& one = generator_of(generator);
    *given(info, "info") = {one.context(), one.vocabulary_size(), one.max_streams()};
  });
}

pumice_status pumice_generator_get_stats(const pumice_generator* generator, pumice_generator_stats* stats) {
  return attempt([&] {
    const GeneratorStats now = generator_of(generator).stats();
    *given(stats, "stats") = {now.running_streams, now.waiting_streams,  now.cache_tokens, now.used_cache_tokens,
                              now.layers,          now.gpu_layers,       now.steps,        now.prompt_tokens,
                              now.cached_tokens,   now.generated_tokens, now.preemptions,  now.recordings};
  });
}

pumice_status pumice_generator_device(const pumice_generator* generator, pumice_device** device) {
  return create(device, [&] { return generator_of(generator).device(); });
}

pumice_status pumice_generator_warm_up(const pumice_generator* generator, const pumice_token* token) {
  return attempt([&] { generator_of(generator).warm_up(stop_of(token)); });
}

void pumice_generator_release(pumice_generator* generator) { release(generator); }

pumice_status pumice_stream_options_create(pumice_stream_options** options) {
  return create(options, [] { return StreamOptions(); });
}

pumice_status pumice_stream_options_set_max_tokens(pumice_stream_options* options, int64_t count) {
  return attempt([&] { settings(options).max_tokens = count; });
}

pumice_status pumice_stream_options_set_repetition_penalty(pumice_stream_options* options, double penalty) {
  return attempt([&] { settings(options).sampling.repetition_penalty = penalty; });
}

pumice_status pumice_stream_options_set_temperature(pumice_stream_options* options, double temperature) {
  return attempt([&] { settings(options).sampling.temperature = temperature; });
}

pumice_status pumice_stream_options_set_top_k(pumice_stream_options* options, int64_t count) {
  return attempt([&] { settings(options).sampling.top_k = count; });
}

pumice_status pumice_stream_options_set_top_p(pumice_stream_options* options, double probability) {
  return attempt([&] { settings(options).sampling.top_p = probability; });
}

pumice_status pumice_stream_options_set_min_p(pumice_stream_options* options, double share) {
  return attempt([&] { settings(options).sampling.min_p = share; });
}

pumice_status pumice_stream_options_set_seed(pumice_stream_options* options, uint64_t seed) {
  return attempt([&] { settings(options).sampling.seed = seed; });
}

pumice_status pumice_stream_options_add_stop_token(pumice_stream_options* options, int32_t id) {
  return attempt([&] { settings(options).stop_tokens.push_back(id); });
}

void pumice_stream_options_release(pumice_stream_options* options) { delete options; }

pumice_status pumice_generator_start(const pumice_generator* generator, const int32_t* prompt, size_t length,
                                     const pumice_stream_options* options, pumice_stream** stream) {
  return create(stream, [&] {
    return generator_of(generator).start({length > 0 ? given(prompt, "prompt") : prompt, length},
                                         options != nullptr ? options->options : StreamOptions());
  });
}

pumice_status pumice_stream_next(const pumice_stream* stream, int32_t* id, const pumice_token* token) {
  return attempt([&] {
    *given(id, "id") = PUMICE_END_OF_STREAM;
    *id = stream_of(stream).next(stop_of(token)).value_or(PUMICE_END_OF_STREAM);
  });
}

pumice_status pumice_stream_describe(const pumice_stream* stream, pumice_stream_info* info) {
  return attempt([&] {
    constexpr std::array kReasons = {PUMICE_FINISH_STOP, PUMICE_FINISH_LENGTH, PUMICE_FINISH_CANCELLED};
    const std::optional<FinishReason> reason = stream_of(stream).finish_reason();
    *given(info, "info") = {reason ? kReasons[static_cast<size_t>(*reason)] : PUMICE_UNFINISHED,
                            stream->stream.cached_tokens()};
  });
}

void pumice_stream_close(const pumice_stream* stream) {
  if (stream != nullptr) stream->stream.close();
}

void pumice_stream_release(pumice_stream* stream) { release(stream); }
