// The PJRT plugin, through its table as JAX calls it, with programs as text.
#include "pjrt/plugin.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <complex>
#include <future>
#include <stdexcept>

#include "pumice/device.hpp"
#include "pumice/errors.hpp"

namespace pumice::pjrt {
namespace {

using enum api::ElementType;

std::vector<int32_t> logged;

// Callback 0 logs its operand, 1 squares it, and any other fails.
std::vector<std::vector<std::byte>> call_host(int64_t index, std::span<const Literal> operands) {
  if (index > 1) throw Error("the callback has failed");
  const auto number = static_cast<int32_t>(operands[0][0].integer());
  if (index == 0) return logged.push_back(number), std::vector<std::vector<std::byte>>();
  const Literal square(Scalar::of_integer(DType::kI32, int64_t{number} * number));
  return {{square.bytes().begin(), square.bytes().end()}};
}

const api::Table& table() { return connect({.call_host = call_host}); }

struct Refusal : std::runtime_error {
  Refusal(api::Code code, api::Text message) : runtime_error(std::string(api::text_of(message))), code(code) {}
  api::Code code;
};

// Throws what the plugin refuses with.
void check(Failure* failure) {
  if (failure == nullptr) return;
  api::Query<Failure, api::Code> code{.object = failure, .answer = api::Code::kUnavailable};
  api::Query<Failure, api::Text> message{.object = failure};
  const std::shared_ptr<Failure> held(failure, [](Failure* dying) {
    api::Action<Failure> destruction{.object = dying};
    table().error_destroy(&destruction);
  });
  table().error_get_code(&code);
  table().error_message(&message);
  throw Refusal(code.answer, message.answer);
}

template <typename Record>
Record call(api::Entry<Record> entry, std::type_identity_t<Record> record) {
  check(entry(&record));
  return record;
}

template <typename Object, typename Answer>
Answer ask(api::Entry<api::Query<Object, Answer>> entry, Object* object) {
  return call(entry, {.object = object}).answer;
}

template <typename Object>
std::shared_ptr<Object> owned(Object* object, api::Entry<api::Action<Object>> destroy) {
  return {object, [destroy](Object* dying) { call(destroy, {.object = dying}); }};
}

// As JAX does it: it listens, and may destroy the event before its end.
void wait_for(Event* event) {
  const auto outcome = std::make_shared<std::promise<Failure*>>();
  const auto listener = [](Failure* failure, void* promise) {
    const std::unique_ptr<decltype(outcome)> own(static_cast<decltype(outcome)*>(promise));
    (*own)->set_value(failure);
  };
  call(table().event_on_ready, {.event = event, .callback = listener, .user_arg = new auto(outcome)});
  call(table().event_destroy, {.object = event});
  check(outcome->get_future().get());
}

void expect_refusal(api::Code code, std::string_view words, const std::function<void()>& act) {
  try {
    act();
    ADD_FAILURE() << "not refused: " << words;
  } catch (const Refusal& refusal) {
    EXPECT_EQ(refusal.code, code) << refusal.what();
    EXPECT_NE(std::string_view(refusal.what()).find(words), std::string::npos) << refusal.what();
  }
}

class Plugin : public testing::TestWithParam<std::string_view> {
 protected:
  using Held = std::shared_ptr<Buffer>;

  void SetUp() override {
    if (std::ranges::count(query_available_drivers(), GetParam()) == 0) GTEST_SKIP() << "the driver is missing";
    const api::NamedValue uri{.name = api::list_of(std::string_view("uri")),
                              .string_value = GetParam().data(),
                              .value_size = GetParam().size()};
    client_ = owned(call(table().client_create, {.create_options = {&uri, 1}}).client, table().client_destroy);
  }
  void TearDown() override { wait_for_events(); }

  template <typename T>
  Held put(api::ElementType type, const std::vector<T>& elements, const std::vector<int64_t>& shape,
           const std::vector<int64_t>& strides = {}, size_t first = 0) {
    const auto record =
        call(table().client_buffer_from_host_buffer, {.client = client_.get(),
                                                      .data = std::as_bytes(std::span(elements).subspan(first)).data(),
                                                      .type = type,
                                                      .dims = api::list_of(shape),
                                                      .byte_strides = api::list_of(strides)});
    wait_for(record.done_with_host_buffer);
    return owned(record.buffer, table().buffer_destroy);
  }

  template <typename T>
  static std::vector<T> get(const Held& buffer) {
    std::vector<T> elements(ask(table().buffer_on_device_size_in_bytes, buffer.get()) / sizeof(T));
    const std::span bytes = std::as_writable_bytes(std::span(elements));
    wait_for(call(table().buffer_to_host_buffer, {.src = buffer.get(), .dst = bytes.data(), .dst_size = bytes.size()})
                 .event);
    return elements;
  }

  std::shared_ptr<Executable> compile(std::string_view text) {
    const api::Program program{.code = api::list_of(text), .format = api::list_of(std::string_view("mlir"))};
    return owned(call(table().client_compile, {.client = client_.get(), .program = &program}).executable,
                 table().loaded_executable_destroy);
  }

  static std::vector<Held> run(const std::shared_ptr<Executable>& executable, const std::vector<Held>& given,
                               const std::vector<int64_t>& kept = {}) {
    std::vector<Buffer*> arguments(given.size());
    std::ranges::transform(given, arguments.begin(), &Held::get);
    std::vector<Buffer*> results(ask(table().executable_num_outputs, executable.get()));
    const std::array argument_lists{arguments.data()};
    const std::array output_lists{results.data()};
    const api::ExecuteOptions options{.non_donatable_input_indices = api::list_of(kept)};
    Event* end = nullptr;
    call(table().loaded_executable_execute,
         {{}, executable.get(), &options, argument_lists.data(), 1, arguments.size(), output_lists.data(), &end});
    std::vector<Held> held(results.size());
    std::ranges::transform(results, held.begin(), [](Buffer* result) { return owned(result, table().buffer_destroy); });
    wait_for(end);
    return held;
  }

  std::shared_ptr<Client> client_;
};

TEST_P(Plugin, StridedElementsArriveInOrder) {
  const std::vector<int16_t> elements{0, 1, 2, 3, 4, 5};
  using Numbers = std::vector<int16_t>;
  EXPECT_EQ(get<int16_t>(put(kS16, elements, {3, 2}, {2, 6})), (Numbers{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(get<int16_t>(put(kS16, elements, {2, 2}, {-6, 2}, 4)), (Numbers{4, 5, 1, 2}));
  EXPECT_EQ(get<int16_t>(put(kS16, elements, {2, 3}, {2, 0})), (Numbers{0, 0, 0, 1, 1, 1}));
  EXPECT_EQ(get<int16_t>(put(kS16, elements, {0, 3}, {2, 2})), Numbers());
}

TEST_P(Plugin, ComplexNumbersAndTokensPassTheBoundary) {
  const auto square = compile(R"(
    func.func @main(%t: !stablehlo.token, %z: tensor<2xcomplex<f32>>) -> (!stablehlo.token, tensor<2xcomplex<f32>>) {
      %0 = stablehlo.multiply %z, %z : tensor<2xcomplex<f32>>
      return %t, %0 : !stablehlo.token, tensor<2xcomplex<f32>>
    })");
  using Numbers = std::vector<std::complex<float>>;
  const std::vector<Held> results = run(square, {put<char>(kPred, {}, {0}), put(kC64, Numbers{{0, 1}, {2, 3}}, {2})});
  EXPECT_EQ(ask(table().buffer_element_type, results[0].get()), kToken);
  EXPECT_EQ(ask(table().buffer_dimensions, results[1].get()).size, 1);
  EXPECT_EQ(get<std::complex<float>>(run(square, results)[1]), (Numbers{{1, 0}, {-119, -120}}));
}

TEST_P(Plugin, ADonatedBufferIsGoneButItsCopyIsNot) {
  const auto twice = compile(R"(
    func.func @main(%x: tensor<2xf32> {tf.aliasing_output = 0 : i32}) -> tensor<2xf32> {
      %0 = stablehlo.add %x, %x : tensor<2xf32>
      return %0 : tensor<2xf32>
    })");
  const Held x = put<float>(kF32, {1, 2}, {2});
  run(twice, {x}, {0});
  EXPECT_FALSE(ask(table().buffer_is_deleted, x.get()));
  const Held copy = owned(call(table().buffer_copy_to_memory, {.buffer = x.get()}).dst_buffer, table().buffer_destroy);
  EXPECT_EQ(get<float>(run(twice, run(twice, {x}))[0]), (std::vector<float>{4, 8}));
  EXPECT_TRUE(ask(table().buffer_is_deleted, x.get()));
  EXPECT_EQ(get<float>(copy), (std::vector<float>{1, 2}));

  expect_refusal(api::Code::kInvalidArgument, "donated", [&] { run(twice, {x}); });
  expect_refusal(api::Code::kInvalidArgument, "donated", [&] { get<float>(x); });
  expect_refusal(api::Code::kInvalidArgument, "donated", [&] { wait_for(ask(table().buffer_ready_event, x.get())); });
  expect_refusal(api::Code::kInvalidArgument, "takes 1 arguments", [&] { run(twice, {}); });
}

TEST_P(Plugin, CallbacksRunInOrderInLoopsAndBranches) {
  const auto count = compile(R"(
    func.func @main(%n: tensor<i32>) {
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %one = stablehlo.constant dense<1> : tensor<i32>
      %end = stablehlo.while(%i = %zero) : tensor<i32> cond {
        %more = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      } do {
        %odd = stablehlo.and %i, %one : tensor<i32>
        "stablehlo.case"(%odd) ({
          stablehlo.return
        }, {
          %square = stablehlo.custom_call @xla_ffi_python_cpu_callback(%i) {mhlo.backend_config = {index = 1 : ui64}}
            : (tensor<i32>) -> tensor<i32>
          func.call @log(%square) : (tensor<i32>) -> ()
          stablehlo.return
        }) : (tensor<i32>) -> ()
        %next = stablehlo.add %i, %one : tensor<i32>
        stablehlo.return %next : tensor<i32>
      }
      func.call @log(%zero) : (tensor<i32>) -> ()
      func.call @log(%zero) : (tensor<i32>) -> ()
      return
    }
    func.func private @log(%x: tensor<i32>) {
      stablehlo.custom_call @xla_ffi_python_cpu_callback(%x)
        {has_side_effect = true, mhlo.backend_config = {index = 0 : ui64}} : (tensor<i32>) -> ()
      return
    })");
  logged.clear();
  EXPECT_TRUE(run(count, {put<int32_t>(kS32, {6}, {})}).empty());
  EXPECT_EQ(logged, (std::vector<int32_t>{1, 9, 25, 0, 0}));
}

TEST_P(Plugin, FailuresHaveTheirCodes) {
  const auto program = [](std::string_view target) {
    return "func.func @main() -> tensor<i32> { %0 = stablehlo.custom_call @" + std::string(target) +
           "() {mhlo.backend_config = {index = 2 : ui64}} : () -> tensor<i32>\n return %0 : tensor<i32> }";
  };
  const auto failing = compile(program("xla_ffi_python_cpu_callback"));
  expect_refusal(api::Code::kInternal, "the callback has failed", [&] { run(failing, {}); });
  expect_refusal(api::Code::kUnimplemented, "@unheard_of", [&] { compile(program("unheard_of")); });
  expect_refusal(api::Code::kInvalidArgument, "line 1", [&] { compile("func.func @main("); });
  expect_refusal(api::Code::kUnimplemented, "feature", [] { call(table().topologies.entries[0], {}); });
}

TEST_P(Plugin, MemoryIsCountedUntilABufferIsDeleted) {
  const auto in_use = [&] { return call(table().device_memory_stats, {.device = client_.get()}).bytes_in_use; };
  const int64_t before = in_use();
  const Held buffer = put(kU8, std::vector<uint8_t>(1 << 20), {1 << 20});
  wait_for(ask(table().buffer_ready_event, buffer.get()));
  EXPECT_GE(in_use(), before + (1 << 20));
  call(table().buffer_delete, {.object = buffer.get()});
  EXPECT_EQ(in_use(), before);
}

INSTANTIATE_TEST_SUITE_P(Drivers, Plugin, testing::Values("cpu", "vulkan"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace pumice::pjrt
