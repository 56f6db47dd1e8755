// Pumice's C interface. Its ABI is stable: a program that was built against it runs with every later release.
//
// A function that can fail returns a status, and pumice_last_error() says why. It then gives no handles: each that it
// would have given is NULL. Handles may be released in any order, and releasing NULL does nothing. Any number of
// threads may use a handle at once, except to release it or to set options. Text and paths are in UTF-8.
#ifndef PUMICE_PUMICE_H
#define PUMICE_PUMICE_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__) && !defined(_WIN32)
#define PUMICE_C_API __attribute__((visibility("default")))
#else
#define PUMICE_C_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors and messages

typedef int32_t pumice_status;
enum {
  PUMICE_OK = 0,
  PUMICE_ERROR = 1,              ///< A file cannot be written, or Pumice itself is at fault.
  PUMICE_MODEL_ERROR = 2,        ///< The model cannot be read, or is not valid.
  PUMICE_INPUT_ERROR = 3,        ///< An argument is wrong: its name, type, shape or value.
  PUMICE_UNSUPPORTED_ERROR = 4,  ///< The model needs something that Pumice or the device does not have.
  PUMICE_DEVICE_MISSING = 5,
  PUMICE_OUT_OF_MEMORY = 6,  ///< On the device or on the host.
  PUMICE_DEVICE_LOST = 7,
  PUMICE_CANCELLED = 8
};

/// The message of this thread's last failure, of up to 4095 bytes. It stays until the thread's next one.
PUMICE_C_API const char* pumice_last_error(void);

/// Such as "0.1.0".
PUMICE_C_API const char* pumice_version(void);

typedef int32_t pumice_log_level;
enum { PUMICE_LOG_DEBUG = 0, PUMICE_LOG_WARNING = 1 };

typedef void (*pumice_log_callback)(void* context, pumice_log_level level, const char* message);

/// Sends messages of the `lowest` level and above to `callback`, which any thread may call. NULL drops them. Calls of
/// Pumice that are under way may still use the callback and context that this replaces.
PUMICE_C_API pumice_status pumice_set_log_callback(pumice_log_callback callback, void* context,
                                                   pumice_log_level lowest);

// ---- Cancelling

/// Once it is cancelled, every load and run that was given it returns PUMICE_CANCELLED, now and later.
typedef struct pumice_token pumice_token;

PUMICE_C_API pumice_status pumice_token_create(pumice_token** token);
/// For any thread, but not for a signal handler.
PUMICE_C_API void pumice_token_cancel(pumice_token* token);
PUMICE_C_API void pumice_token_release(pumice_token* token);

// ---- Devices

typedef struct pumice_device pumice_device;

/// Its text lives as long as the handle that it came from, or the call of the visitor.
typedef struct pumice_device_info {
  const char* uri;
  const char* name;
  const char* type;  ///< "discrete", "integrated", "virtual", "software" or "cpu".
  const char* vendor;
  const char* uuid;
  uint64_t memory_bytes;
} pumice_device_info;

typedef struct pumice_memory_stats {
  uint64_t live_buffers;
  uint64_t live_bytes;
  uint64_t peak_bytes;
  uint64_t reserved_bytes;
  uint64_t budget_bytes;
} pumice_memory_stats;

/// Calls `visit` for each device of each driver that loads.
PUMICE_C_API pumice_status pumice_list_devices(void (*visit)(void* context, const pumice_device_info* info),
                                               void* context);
/// Opens a URI such as "vulkan://0" or "cpu", or with NULL the default device.
PUMICE_C_API pumice_status pumice_device_open(const char* uri, pumice_device** device);
PUMICE_C_API pumice_status pumice_device_describe(const pumice_device* device, pumice_device_info* info);
PUMICE_C_API pumice_status pumice_device_memory_stats(const pumice_device* device, pumice_memory_stats* stats);
/// Returns unused memory to the system.
PUMICE_C_API pumice_status pumice_device_trim(const pumice_device* device);
PUMICE_C_API void pumice_device_release(pumice_device* device);

// ---- Tensors

typedef int32_t pumice_dtype;
enum {
  PUMICE_BOOL = 0,  ///< One byte, 0 or 1.
  PUMICE_I8 = 1,
  PUMICE_I16 = 2,
  PUMICE_I32 = 3,
  PUMICE_I64 = 4,
  PUMICE_U8 = 5,
  PUMICE_U16 = 6,
  PUMICE_U32 = 7,
  PUMICE_U64 = 8,
  PUMICE_F16 = 9,
  PUMICE_BF16 = 10,
  PUMICE_F32 = 11,
  PUMICE_F64 = 12,
  // Each element of these is the low bits of a byte of its own.
  PUMICE_I2 = 13,
  PUMICE_I4 = 14,
  PUMICE_U2 = 15,
  PUMICE_U4 = 16,
  PUMICE_F4E2M1 = 17,
  PUMICE_F8E4M3FN = 18,
  PUMICE_F8E4M3FNUZ = 19,
  PUMICE_F8E5M2 = 20,
  PUMICE_F8E5M2FNUZ = 21,
  PUMICE_F8E8M0 = 22
};

/// Such as "f32". NULL for a number that is no type.
PUMICE_C_API const char* pumice_dtype_name(pumice_dtype dtype);
/// Bytes per element. 0 for a number that is no type.
PUMICE_C_API size_t pumice_dtype_size(pumice_dtype dtype);

/// Row-major elements in host memory. A function only borrows them, for the length of its call.
typedef struct pumice_tensor {
  pumice_dtype dtype;
  int32_t rank;
  const int64_t* shape;
  const void* data;
  size_t size_bytes;
} pumice_tensor;

/// A tensor on a device. It never changes, though the work that fills it may still be under way.
typedef struct pumice_array pumice_array;

/// Copies host memory to a device.
PUMICE_C_API pumice_status pumice_array_create(const pumice_device* device, const pumice_tensor* tensor,
                                               pumice_array** array);
/// What it gives lives as long as the handle. For an array on the CPU it waits, and `data` is the elements themselves.
/// For any other it does not wait, and `data` is NULL.
PUMICE_C_API pumice_status pumice_array_view(const pumice_array* array, pumice_tensor* tensor);
/// Waits for the work that fills the array, and reports what that work ran into.
PUMICE_C_API pumice_status pumice_array_wait(const pumice_array* array);
/// Waits, and copies the elements out. `dtype` and `size_bytes` must be the array's own.
PUMICE_C_API pumice_status pumice_array_read(const pumice_array* array, pumice_dtype dtype, void* destination,
                                             size_t size_bytes);
PUMICE_C_API void pumice_array_release(pumice_array* array);

// ---- Options of loading

/// A load copies what it needs of them.
typedef struct pumice_options pumice_options;

typedef int32_t pumice_precision;
enum {
  PUMICE_PRECISION_MODEL = 0,  ///< The model's own types.
  PUMICE_PRECISION_F16 = 1,    ///< Permits 16-bit storage where the device gains from it.
  PUMICE_PRECISION_F32 = 2,    ///< Widens a 16-bit model.
  PUMICE_PRECISION_BF16 = 3    ///< Permits bf16 products on a processor that has instructions for them.
};

/// What a language model's float weights are packed to as it loads.
typedef int32_t pumice_quantization;
enum { PUMICE_QUANTIZATION_NONE = 0, PUMICE_QUANTIZATION_Q4 = 1, PUMICE_QUANTIZATION_Q8 = 2 };

PUMICE_C_API pumice_status pumice_options_create(pumice_options** options);
PUMICE_C_API pumice_status pumice_options_set_device(pumice_options* options, const pumice_device* device);
PUMICE_C_API pumice_status pumice_options_set_precision(pumice_options* options, pumice_precision precision);
PUMICE_C_API pumice_status pumice_options_set_quantization(pumice_options* options, pumice_quantization quantization);
/// Fixes a named dimension.
PUMICE_C_API pumice_status pumice_options_set_dim(pumice_options* options, const char* name, int64_t size);
/// Compiles and reserves memory at load for every size of a named dimension up to this one.
PUMICE_C_API pumice_status pumice_options_set_max_dim(pumice_options* options, const char* name, int64_t size);
/// Asks for an output. If any are asked for, the rest are dropped.
PUMICE_C_API pumice_status pumice_options_add_output(pumice_options* options, const char* name);
/// Keeps an output on the device, as this input of the next call. Each name may hold one `*`.
PUMICE_C_API pumice_status pumice_options_add_state(pumice_options* options, const char* output, const char* input);
PUMICE_C_API pumice_status pumice_options_set_token(pumice_options* options, const pumice_token* token);
PUMICE_C_API void pumice_options_release(pumice_options* options);

// ---- Models

typedef struct pumice_model pumice_model;

// `options` may be NULL.

/// Loads a module file, an ONNX file, StableHLO text, or a language model's GGUF file or folder.
PUMICE_C_API pumice_status pumice_model_load(const char* path, const pumice_options* options, pumice_model** model);
/// The same from memory, which may be reused once the call returns.
PUMICE_C_API pumice_status pumice_model_load_bytes(const void* data, size_t size, const pumice_options* options,
                                                   pumice_model** model);
/// The same with no copy. The bytes must stay as they are until the model and all that came from it are released.
PUMICE_C_API pumice_status pumice_model_load_static(const void* data, size_t size, const pumice_options* options,
                                                    pumice_model** model);
/// Writes a module file. It has the variables as they are now, and unless `current_state` is 0, all other state too.
PUMICE_C_API pumice_status pumice_model_save(const pumice_model* model, const char* path, int current_state);
/// A model that shares this one's weights and kernels, and has a copy of its state.
PUMICE_C_API pumice_status pumice_model_clone(const pumice_model* model, pumice_model** clone);
PUMICE_C_API pumice_status pumice_model_device(const pumice_model* model, pumice_device** device);
PUMICE_C_API void pumice_model_release(pumice_model* model);

/// A tensor as the model declares it.
typedef struct pumice_tensor_info {
  const char* name;
  pumice_dtype dtype;
  int32_t rank;                  ///< -1 if it is unknown.
  const int64_t* shape;          ///< -1 for a size that is open.
  const char* const* dim_names;  ///< For each axis, the name of its size or NULL.
} pumice_tensor_info;

// Each of these four gives a list that lives as long as the handle, and its length in `count` unless that is NULL.

PUMICE_C_API const pumice_tensor_info* pumice_model_inputs(const pumice_model* model, size_t* count);
PUMICE_C_API const pumice_tensor_info* pumice_model_outputs(const pumice_model* model, size_t* count);
PUMICE_C_API const pumice_tensor_info* pumice_model_states(const pumice_model* model, size_t* count);
PUMICE_C_API const char* const* pumice_model_functions(const pumice_model* model, size_t* count);

/// One of the model's functions, as a model that shares its state.
PUMICE_C_API pumice_status pumice_model_function(const pumice_model* model, const char* name, pumice_model** function);

typedef struct pumice_input {
  const char* name;      ///< If NULL, that of the model's input at the same position.
  pumice_tensor tensor;  ///< The value, if `array` is NULL.
  const pumice_array* array;
} pumice_input;

/// Runs the model and waits. `outputs` receives an array on the CPU for each of the model's outputs, in their order,
/// and `output_count` must be their number. `token` may be NULL.
PUMICE_C_API pumice_status pumice_model_run(const pumice_model* model, const pumice_input* inputs, size_t input_count,
                                            pumice_array** outputs, size_t output_count, const pumice_token* token);
/// The same, but it does not wait, and the outputs stay on the model's device.
PUMICE_C_API pumice_status pumice_model_start(const pumice_model* model, const pumice_input* inputs, size_t input_count,
                                              pumice_array** outputs, size_t output_count);

/// A snapshot, which later calls do not change.
PUMICE_C_API pumice_status pumice_model_get_state(const pumice_model* model, const char* name, pumice_array** array);
PUMICE_C_API pumice_status pumice_model_set_state(const pumice_model* model, const pumice_input* value);
/// Makes one state as it was at first, or with NULL all. That also mends what a failed call has left.
PUMICE_C_API pumice_status pumice_model_reset_state(const pumice_model* model, const char* name);

// ---- Generating tokens

/// A language model with its cache of keys and values. Its streams share steps, whichever threads read them.
typedef struct pumice_generator pumice_generator;

// These options are for generators alone.

/// The most tokens in a stream, with its prompt. By default the model's own limit, or less where memory is short.
PUMICE_C_API pumice_status pumice_options_set_context(pumice_options* options, int64_t tokens);
/// How many streams share a step: 32 by default, and at most 256. Further ones wait their turn.
PUMICE_C_API pumice_status pumice_options_set_max_streams(pumice_options* options, int64_t streams);
/// How many tokens' keys and values are kept, for all streams together. By default, memory decides.
PUMICE_C_API pumice_status pumice_options_set_cache_tokens(pumice_options* options, int64_t tokens);
/// How many layers run on the device. The rest run on the CPU. By default, as many as fit.
PUMICE_C_API pumice_status pumice_options_set_gpu_layers(pumice_options* options, int64_t layers);

typedef struct pumice_generator_info {
  int64_t context;
  int64_t vocabulary_size;
  int64_t max_streams;
} pumice_generator_info;

typedef struct pumice_generator_stats {
  uint64_t running_streams;
  uint64_t waiting_streams;
  uint64_t cache_tokens;
  uint64_t used_cache_tokens;
  uint64_t layers;
  uint64_t gpu_layers;
  // These count from the load.
  uint64_t steps;
  uint64_t prompt_tokens;
  uint64_t cached_tokens;
  uint64_t generated_tokens;
  uint64_t preemptions;
  uint64_t recordings;
} pumice_generator_stats;

/// Loads a GGUF file, or a folder with config.json and safetensors. `options` may be NULL.
PUMICE_C_API pumice_status pumice_generator_load(const char* path, const pumice_options* options,
                                                 pumice_generator** generator);
PUMICE_C_API pumice_status pumice_generator_describe(const pumice_generator* generator, pumice_generator_info* info);
PUMICE_C_API pumice_status pumice_generator_get_stats(const pumice_generator* generator, pumice_generator_stats* stats);
PUMICE_C_API pumice_status pumice_generator_device(const pumice_generator* generator, pumice_device** device);
/// Compiles now all that any mix of streams can need. `token` may be NULL.
PUMICE_C_API pumice_status pumice_generator_warm_up(const pumice_generator* generator, const pumice_token* token);
PUMICE_C_API void pumice_generator_release(pumice_generator* generator);

/// A stream copies them, and checks them, when it starts. By default it draws from the model's own distribution, with a
/// new seed, until the context is full.
typedef struct pumice_stream_options pumice_stream_options;

PUMICE_C_API pumice_status pumice_stream_options_create(pumice_stream_options** options);
PUMICE_C_API pumice_status pumice_stream_options_set_max_tokens(pumice_stream_options* options, int64_t count);
PUMICE_C_API pumice_status pumice_stream_options_set_repetition_penalty(pumice_stream_options* options, double penalty);
/// With 0, each token is the first of the likeliest.
PUMICE_C_API pumice_status pumice_stream_options_set_temperature(pumice_stream_options* options, double temperature);
PUMICE_C_API pumice_status pumice_stream_options_set_top_k(pumice_stream_options* options, int64_t count);
PUMICE_C_API pumice_status pumice_stream_options_set_top_p(pumice_stream_options* options, double probability);
PUMICE_C_API pumice_status pumice_stream_options_set_min_p(pumice_stream_options* options, double share);
PUMICE_C_API pumice_status pumice_stream_options_set_seed(pumice_stream_options* options, uint64_t seed);
/// This token ends the stream, and is not given.
PUMICE_C_API pumice_status pumice_stream_options_add_stop_token(pumice_stream_options* options, int32_t id);
PUMICE_C_API void pumice_stream_options_release(pumice_stream_options* options);

/// The tokens that follow one prompt.
typedef struct pumice_stream pumice_stream;

enum { PUMICE_END_OF_STREAM = -1 };

typedef int32_t pumice_finish_reason;
enum {
  PUMICE_UNFINISHED = 0,  ///< There may be more to read, or it has failed.
  PUMICE_FINISH_STOP = 1,
  PUMICE_FINISH_LENGTH = 2,
  PUMICE_FINISH_CANCELLED = 3
};

typedef struct pumice_stream_info {
  pumice_finish_reason finish_reason;
  int64_t cached_tokens;  ///< How many of the prompt's were found in the cache. It is known with the first token.
} pumice_stream_info;

/// Returns at once. The prompt must leave the context room for a token. `options` may be NULL.
PUMICE_C_API pumice_status pumice_generator_start(const pumice_generator* generator, const int32_t* prompt,
                                                  size_t length, const pumice_stream_options* options,
                                                  pumice_stream** stream);
/// Waits for the next token. At the end, and after a failure, `id` is PUMICE_END_OF_STREAM. A call that is cancelled
/// through `token`, which may be NULL, closes the stream.
PUMICE_C_API pumice_status pumice_stream_next(const pumice_stream* stream, int32_t* id, const pumice_token* token);
PUMICE_C_API pumice_status pumice_stream_describe(const pumice_stream* stream, pumice_stream_info* info);
/// Frees its place and ends it, also while another thread waits for its next token.
PUMICE_C_API void pumice_stream_close(const pumice_stream* stream);
/// Closes it too.
PUMICE_C_API void pumice_stream_release(pumice_stream* stream);

#ifdef __cplusplus
}
#endif

#endif
