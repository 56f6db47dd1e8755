// Tests the C interface on one device. It runs in a folder with the models that test_c_api.py writes.
#include <pthread.h>
#include <pumice/pumice.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == PUMICE_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(pumice_last_error(), words) != NULL)

static void check(int holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\nthe last error: %s\n", line, condition, pumice_last_error());
  exit(1);
}

static const int64_t kRow[] = {1, 3};
static const float kA[] = {1, 2, 3};
static const float kB[] = {2, 4, 8};
static pumice_device* device;

static pumice_tensor row(const float* data) { return (pumice_tensor){PUMICE_F32, 2, kRow, data, sizeof kA}; }

// Releases the array.
static int holds(pumice_array* array, float first, float second, float third) {
  float values[3];
  OK(pumice_array_read(array, PUMICE_F32, values, sizeof values));
  pumice_array_release(array);
  return values[0] == first && values[1] == second && values[2] == third;
}

static pumice_options* new_options(void) {
  pumice_options* options;
  OK(pumice_options_create(&options));
  OK(pumice_options_set_device(options, device));
  return options;
}

// Releases the options.
static pumice_model* load(const char* path, pumice_options* options) {
  pumice_model* model;
  OK(pumice_model_load(path, options, &model));
  pumice_options_release(options);
  return model;
}

static void count_if_open(void* count, const pumice_device_info* info) {
  pumice_device_info open;
  OK(pumice_device_describe(device, &open));
  *(int*)count += strcmp(info->name, open.name) == 0;
}

static void devices_are_listed_and_opened(void) {
  int count = 0;
  OK(pumice_list_devices(count_if_open, &count));
  CHECK(count == 1);
  pumice_device* missing = device;
  FAILS(pumice_device_open("cpu://7", &missing), PUMICE_DEVICE_MISSING, "cpu://0");
  CHECK(missing == NULL);
  CHECK(strcmp(pumice_dtype_name(PUMICE_BF16), "bf16") == 0 && pumice_dtype_size(PUMICE_I64) == 8);
  CHECK(pumice_dtype_name(-1) == NULL && pumice_dtype_size(1000) == 0);
}

static void a_model_describes_itself_and_runs(void) {
  pumice_model* model = load("arithmetic.onnx", new_options());
  size_t count;
  const pumice_tensor_info* info = pumice_model_inputs(model, &count);
  CHECK(count == 2 && strcmp(info[1].name, "b") == 0 && info[1].dtype == PUMICE_F32 && info[1].rank == 2);
  CHECK(info[1].shape[0] == -1 && info[1].shape[1] == 3);
  CHECK(strcmp(info[1].dim_names[0], "rows") == 0 && info[1].dim_names[1] == NULL);
  CHECK(strcmp(pumice_model_outputs(model, NULL)[1].name, "difference") == 0);

  const pumice_input by_name[] = {{"b", row(kB), NULL}, {"a", row(kA), NULL}};
  pumice_array* outputs[2];
  OK(pumice_model_run(model, by_name, 2, outputs, 2, NULL));
  pumice_tensor view;
  OK(pumice_array_view(outputs[0], &view));
  CHECK(view.rank == 2 && view.shape[1] == 3 && view.size_bytes == 12 && ((const float*)view.data)[2] == 0.375F);
  CHECK(holds(outputs[0], 0.5F, 0.5F, 0.375F) && holds(outputs[1], -1, -2, -5));

  pumice_array* b;
  OK(pumice_array_create(device, &by_name[0].tensor, &b));
  const pumice_input by_position[] = {{.tensor = row(kA)}, {.array = b}};
  OK(pumice_model_start(model, by_position, 2, outputs, 2));
  pumice_array_release(b);
  pumice_model_release(model);
  OK(pumice_array_wait(outputs[1]));
  CHECK(holds(outputs[0], 0.5F, 0.5F, 0.375F) && holds(outputs[1], -1, -2, -5));
}

static void options_narrow_a_model(void) {
  pumice_options* options = new_options();
  OK(pumice_options_set_dim(options, "rows", 1));
  OK(pumice_options_add_output(options, "difference"));
  OK(pumice_options_set_precision(options, PUMICE_PRECISION_F32));
  FAILS(pumice_options_set_precision(options, 4), PUMICE_INPUT_ERROR, "4 is no precision");
  OK(pumice_options_set_quantization(options, PUMICE_QUANTIZATION_NONE));
  FAILS(pumice_options_set_quantization(options, 3), PUMICE_INPUT_ERROR, "3 is no quantization");
  pumice_model* model = load("arithmetic.onnx", options);
  size_t count;
  CHECK(strcmp(pumice_model_outputs(model, &count)->name, "difference") == 0 && count == 1);
  CHECK(pumice_model_inputs(model, NULL)->shape[0] == 1);
  pumice_model_release(model);

  options = new_options();
  OK(pumice_options_set_max_dim(options, "columns", 4));
  FAILS(pumice_model_load("arithmetic.onnx", options, &model), PUMICE_INPUT_ERROR, "\"columns\"");
  pumice_options_release(options);
}

static void mistakes_give_a_status_and_no_handle(void) {
  pumice_model* model = load("arithmetic.onnx", new_options());
  pumice_model* other = model;
  FAILS(pumice_model_load("absent.pumice", NULL, &other), PUMICE_MODEL_ERROR, "absent.pumice");
  CHECK(other == NULL);
  FAILS(pumice_model_load("unsupported.onnx", NULL, &other), PUMICE_UNSUPPORTED_ERROR, "Unheard");
  FAILS(pumice_model_load_bytes("no model", 8, NULL, &other), PUMICE_MODEL_ERROR, "");
  FAILS(pumice_model_load_bytes(NULL, 8, NULL, &other), PUMICE_INPUT_ERROR, "`data` is NULL");
  FAILS(pumice_model_load(NULL, NULL, &other), PUMICE_INPUT_ERROR, "`path` is NULL");
  FAILS(pumice_model_load("arithmetic.onnx", NULL, NULL), PUMICE_INPUT_ERROR, "NULL");

  const int64_t negative[] = {-1, 3};
  const struct {
    pumice_input second;
    const char* words;
  } cases[] = {
      {{"c", row(kB), NULL}, "no input named \"c\""},
      {{"a", row(kB), NULL}, "twice"},
      {{"b", {PUMICE_I32, 2, kRow, kB, 12}, NULL}, "element type"},
      {{"b", {99, 2, kRow, kB, 12}, NULL}, "99 is no element type"},
      {{"b", {PUMICE_F32, -1, kRow, kB, 12}, NULL}, "axes"},
      {{"b", {PUMICE_F32, 2, NULL, kB, 12}, NULL}, "`shape` is NULL"},
      {{"b", {PUMICE_F32, 2, negative, kB, 12}, NULL}, "-1"},
      {{"b", {PUMICE_F32, 2, kRow, NULL, 12}, NULL}, "`data` is NULL"},
      {{"b", {PUMICE_F32, 2, kRow, kB, 8}, NULL}, "bytes"},
  };
  for (size_t i = 0; i < sizeof cases / sizeof *cases; ++i) {
    const pumice_input inputs[] = {{"a", row(kA), NULL}, cases[i].second};
    pumice_array* outputs[2];
    memset(outputs, 1, sizeof outputs);
    FAILS(pumice_model_run(model, inputs, 2, outputs, 2, NULL), PUMICE_INPUT_ERROR, cases[i].words);
    CHECK(outputs[0] == NULL && outputs[1] == NULL);
  }
  pumice_array* array;
  FAILS(pumice_model_run(model, NULL, 0, &array, 1, NULL), PUMICE_INPUT_ERROR, "room for 1 outputs");
  FAILS(pumice_model_run(NULL, NULL, 0, &array, 1, NULL), PUMICE_INPUT_ERROR, "`model` is NULL");
  const pumice_tensor a = row(kA);
  float too_few[2];
  OK(pumice_array_create(device, &a, &array));
  FAILS(pumice_array_read(array, PUMICE_F32, too_few, sizeof too_few), PUMICE_INPUT_ERROR, "");
  pumice_array_release(array);
  pumice_array_release(NULL);
  pumice_model_release(NULL);
  pumice_model_release(model);
}

static pumice_array* step(const pumice_model* model) {
  const pumice_input input = {.tensor = row(kA)};
  pumice_array* output;
  OK(pumice_model_run(model, &input, 1, &output, 1, NULL));
  return output;
}

static void state_is_kept_and_copied(void) {
  pumice_options* options = new_options();
  OK(pumice_options_add_state(options, "new_*", "old_*"));
  pumice_model* model = load("sum.onnx", options);
  size_t count;
  CHECK(strcmp(pumice_model_states(model, &count)->name, "old_sum") == 0 && count == 1);
  CHECK(holds(step(model), -1, -2, -3) && holds(step(model), -2, -4, -6));
  pumice_model* clone;
  OK(pumice_model_clone(model, &clone));
  OK(pumice_model_reset_state(model, NULL));
  CHECK(holds(step(clone), -3, -6, -9) && holds(step(model), -1, -2, -3));

  const pumice_input value = {"old_sum", row(kB), NULL};
  pumice_array* state;
  OK(pumice_model_set_state(model, &value));
  CHECK(holds(step(model), -3, -6, -11));
  OK(pumice_model_get_state(model, "old_sum", &state));
  CHECK(holds(state, 3, 6, 11));
  FAILS(pumice_model_reset_state(model, "sum"), PUMICE_INPUT_ERROR, "\"old_sum\"");
  pumice_model_release(model);
  pumice_model_release(clone);
}

static void* cancel_soon(void* token) {
  nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
  pumice_token_cancel(token);
  CHECK(pumice_last_error()[0] == '\0');  // each thread has its own
  return NULL;
}

static void another_thread_cancels_an_endless_run(void) {
  pumice_model* model = load("endless.onnx", new_options());
  pumice_token* token;
  pthread_t thread;
  OK(pumice_token_create(&token));
  CHECK(pthread_create(&thread, NULL, cancel_soon, token) == 0);
  const pumice_input input = {.tensor = row(kA)};
  pumice_array* output;
  FAILS(pumice_model_run(model, &input, 1, &output, 1, token), PUMICE_CANCELLED, "cancelled");
  pthread_join(thread, NULL);
  pumice_model_release(model);

  pumice_options* options = new_options();
  OK(pumice_options_set_token(options, token));
  pumice_token_release(token);
  FAILS(pumice_model_load("arithmetic.onnx", options, &model), PUMICE_CANCELLED, "cancelled");
  pumice_options_release(options);
}

static void count_passes(void* count, pumice_log_level level, const char* message) {
  if (level == PUMICE_LOG_DEBUG && strstr(message, "after common subexpressions") != NULL) ++*(int*)count;
}

static void messages_reach_the_callback(void) {
  int count = 0;
  OK(pumice_set_log_callback(count_passes, &count, PUMICE_LOG_WARNING));
  pumice_model_release(load("arithmetic.onnx", new_options()));
  CHECK(count == 0);
  OK(pumice_set_log_callback(count_passes, &count, PUMICE_LOG_DEBUG));
  pumice_model_release(load("arithmetic.onnx", new_options()));
  CHECK(count > 0);
  OK(pumice_set_log_callback(NULL, NULL, PUMICE_LOG_WARNING));
}

static pumice_stream* start_greedy(const pumice_generator* generator, int32_t stop) {
  const int32_t prompt[] = {3, 0};
  pumice_stream_options* options;
  pumice_stream* stream;
  OK(pumice_stream_options_create(&options));
  OK(pumice_stream_options_set_max_tokens(options, 3));
  OK(pumice_stream_options_set_repetition_penalty(options, 10));
  OK(pumice_stream_options_set_temperature(options, 0));
  OK(pumice_stream_options_add_stop_token(options, stop));
  OK(pumice_generator_start(generator, prompt, 2, options, &stream));
  pumice_stream_options_release(options);
  return stream;
}

// Releases the stream. Each token is a decimal digit of `digits`.
static int gives(pumice_stream* stream, int digits, pumice_finish_reason reason) {
  int32_t id, all = 0;
  pumice_stream_info info;
  while (OK(pumice_stream_next(stream, &id, NULL)), id != PUMICE_END_OF_STREAM) all = 10 * all + id;
  OK(pumice_stream_describe(stream, &info));
  pumice_stream_release(stream);
  return all == digits && info.finish_reason == reason;
}

// The model's logits are always 0, 1, 2, 3, 4, 5.
static void a_generator_gives_streams_of_tokens(void) {
  pumice_options* options = new_options();
  pumice_generator* generator;
  OK(pumice_options_set_context(options, 16));
  OK(pumice_options_set_max_streams(options, 1));
  OK(pumice_options_set_cache_tokens(options, 128));
  OK(pumice_options_set_gpu_layers(options, 0));  // test_generator.py has the GPUs
  OK(pumice_generator_load("language", options, &generator));
  pumice_options_release(options);
  pumice_generator_info info;
  OK(pumice_generator_describe(generator, &info));
  CHECK(info.context == 16 && info.vocabulary_size == 6 && info.max_streams == 1);
  OK(pumice_generator_warm_up(generator, NULL));
  CHECK(gives(start_greedy(generator, 1), 542, PUMICE_FINISH_LENGTH));
  CHECK(gives(start_greedy(generator, 2), 54, PUMICE_FINISH_STOP));
  pumice_generator_stats stats;
  OK(pumice_generator_get_stats(generator, &stats));
  CHECK(stats.cache_tokens == 128 && stats.prompt_tokens == 4 && stats.cached_tokens == 1);

  int32_t id = 0;
  pumice_stream* stream;
  pumice_stream_options* settings;
  OK(pumice_stream_options_create(&settings));
  OK(pumice_stream_options_set_max_tokens(settings, 2));
  OK(pumice_stream_options_set_seed(settings, 7));
  OK(pumice_stream_options_set_top_k(settings, 1));
  OK(pumice_stream_options_set_min_p(settings, 0.1));
  OK(pumice_generator_start(generator, &id, 1, settings, &stream));
  CHECK(gives(stream, 55, PUMICE_FINISH_LENGTH));
  OK(pumice_stream_options_set_top_p(settings, 2));
  FAILS(pumice_generator_start(generator, &id, 1, settings, &stream), PUMICE_INPUT_ERROR, "top_p is 2");
  pumice_stream_options_release(settings);
  FAILS(pumice_generator_start(generator, NULL, 1, NULL, &stream), PUMICE_INPUT_ERROR, "`prompt` is NULL");
  CHECK(stream == NULL);

  pumice_token* token;
  OK(pumice_token_create(&token));
  pumice_token_cancel(token);
  stream = start_greedy(generator, 1);
  FAILS(pumice_stream_next(stream, &id, token), PUMICE_CANCELLED, "cancelled");
  CHECK(id == PUMICE_END_OF_STREAM && gives(stream, 0, PUMICE_FINISH_CANCELLED));
  pumice_token_release(token);
  stream = start_greedy(generator, 1);
  pumice_stream_close(stream);
  CHECK(gives(stream, 0, PUMICE_FINISH_CANCELLED));

  stream = start_greedy(generator, 1);
  pumice_generator_release(generator);
  CHECK(gives(stream, 542, PUMICE_FINISH_LENGTH));
}

int main(int count, char** words) {
  CHECK(count == 2);
  OK(pumice_device_open(words[1], &device));
  devices_are_listed_and_opened();
  a_model_describes_itself_and_runs();
  options_narrow_a_model();
  mistakes_give_a_status_and_no_handle();
  state_is_kept_and_copied();
  another_thread_cancels_an_endless_run();
  messages_reach_the_callback();
  a_generator_gives_streams_of_tokens();

  pumice_memory_stats stats;
  OK(pumice_device_trim(device));
  OK(pumice_device_memory_stats(device, &stats));
  CHECK(stats.live_buffers == 0 && stats.peak_bytes > 0);
  pumice_device_release(device);
  printf("%s\n", pumice_version());
  return 0;
}
