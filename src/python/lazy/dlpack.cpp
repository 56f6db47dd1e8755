// Reads and makes PyTorch's tensors through DLPack's C exchange interface, which needs no link to PyTorch.
#include "python/lazy/dlpack.hpp"

#include <algorithm>
#include <deque>
#include <functional>
#include <numeric>
#include <string>

#include "pumice/errors.hpp"

namespace pumice::python::lazy {
namespace {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpuDevice = 1;
constexpr int32_t kExtensionDevice = 12;  // PyTorch's spare device type

// These two are laid out as DLPack specifies DLManagedTensorVersioned and DLPackExchangeAPI.
struct ManagedTensor {
  uint32_t major = kMajorVersion;
  uint32_t minor = 0;
  void* context = nullptr;
  void (*deleter)(ManagedTensor*) = nullptr;
  uint64_t flags = 0;
  nb::dlpack::dltensor tensor = {};
};

struct Exchange {
  uint32_t major;
  uint32_t minor;
  const Exchange* earlier;
  void* allocate;
  void* export_tensor;
  int (*import_tensor)(ManagedTensor* managed, void** object);
  int (*describe)(void* object, nb::dlpack::dltensor* description);
};

struct PyTorch {
  const Exchange* exchange = nullptr;
  nb::object tensor_class;
  std::deque<ElementType> types;
};

PyTorch& pytorch() {
  static auto* const kPyTorch = new PyTorch;  // never destroyed, since tensors may outlive the interpreter
  return *kPyTorch;
}

struct Loan {
  ManagedTensor managed;
  std::shared_ptr<void> owner;
};

// PyTorch frees storages on any thread, with or without the GIL.
void end_loan(ManagedTensor* managed) {
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  delete static_cast<Loan*>(managed->context);
  PyGILState_Release(state);
}

}  // namespace

bool Layout::describes(const TensorView& view) const {
  return type == view.type && std::ranges::equal(shape, view.shape) && std::ranges::equal(strides, view.strides);
}

int64_t element_count(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

bool is_dense(std::span<const int64_t> shape, std::span<const int64_t> strides) {
  // From the innermost axis outwards, each must step over all those before it.
  for (int64_t covered = 1; covered < element_count(shape);) {
    size_t axis = 0;
    while (axis < shape.size() && (shape[axis] == 1 || strides[axis] != covered)) ++axis;
    if (axis == shape.size()) return false;
    covered *= shape[axis];
  }
  return true;
}

void connect_to_pytorch(nb::handle tensor_class, const nb::list& samples) {
  const nb::object capsule = tensor_class.attr("__dlpack_c_exchange_api__");
  const auto* exchange = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange == nullptr) throw nb::python_error();
  while (exchange != nullptr && exchange->major != kMajorVersion) exchange = exchange->earlier;
  if (exchange == nullptr || exchange->describe == nullptr)
    throw UnsupportedError("this PyTorch does not offer version 1 of DLPack's C exchange interface");
  pytorch().exchange = exchange;
  pytorch().tensor_class = nb::borrow(tensor_class);
  for (const nb::handle sample : samples) {
    const nb::object tensor = sample[0];
    const nb::object native = sample[1];
    nb::dlpack::dltensor description;
    if (exchange->describe(tensor.ptr(), &description) != 0) throw nb::python_error();
    pytorch().types.push_back({tensor.attr("dtype"), description.dtype,
                               native.is_none() ? std::nullopt : std::optional(nb::cast<DType>(native))});
  }
}

const ElementType& element_type(nb::handle dtype) {
  for (const ElementType& type : pytorch().types) {
    if (type.dtype.is(dtype)) return type;
  }
  throw UnsupportedError(std::string("the device \"pumice\" has no tensors of ") + nb::str(dtype).c_str());
}

bool is_tensor(nb::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(pytorch().tensor_class.ptr())) != 0;
}

TensorView view_of(nb::handle tensor) {
  nb::dlpack::dltensor it;
  if (!is_tensor(tensor)) return {};
  if (pytorch().exchange->describe(tensor.ptr(), &it) != 0) {
    PyErr_Clear();
    return {};
  }
  const auto type = std::ranges::find(pytorch().types, it.dtype, &ElementType::code);
  const bool is_on_device = it.device.device_type == kExtensionDevice;
  if (type == pytorch().types.end() || (!is_on_device && it.device.device_type != kCpuDevice)) return {};
  const auto rank = static_cast<size_t>(it.ndim);
  return {.place = is_on_device ? TensorView::Place::kDevice : TensorView::Place::kHost,
          .type = &*type,
          .shape = {it.shape, rank},
          .strides = {it.strides, rank},
          .address = reinterpret_cast<uintptr_t>(it.data) + it.byte_offset};
}

nb::object make_tensor(const Layout& layout, uint64_t address, std::shared_ptr<void> owner) {
  auto* loan = new Loan{.managed = {.deleter = end_loan}, .owner = std::move(owner)};
  loan->managed.context = loan;
  // PyTorch copies the shape and the strides, and never follows the address.
  loan->managed.tensor = {.data = reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
                          .device = {.device_type = kExtensionDevice, .device_id = 0},
                          .ndim = static_cast<int32_t>(layout.shape.size()),
                          .dtype = layout.type->code,
                          .shape = const_cast<int64_t*>(layout.shape.data()),
                          .strides = const_cast<int64_t*>(layout.strides.data())};
  void* tensor = nullptr;
  if (pytorch().exchange->import_tensor(&loan->managed, &tensor) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(tensor));
}

}  // namespace pumice::python::lazy
