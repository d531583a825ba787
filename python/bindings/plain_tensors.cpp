#include <towpath/python/bindings/arguments.hpp>

#include <bit>

// Finds the memory of the most common tensors with no Python code. It refuses nothing: whatever is
// in any way unusual is left to `towpath._tensors`. That module also names NumPy's and torch's
// types once it has met them, since the package depends on neither library.
namespace towpath::python {
namespace {

/// DLPack's `DLPackExchangeAPI` of major version 1, as far as it is used here.
struct dlpack_exchange {
  std::uint32_t major;
  std::uint32_t minor;
  const void* older;
  std::array<void (*)(), 3> unused;
  /// Describes a tensor without owning it. It may be null.
  int (*describe)(void* object, nb::dlpack::dltensor* description);
};

/// All of it is kept for good, and guarded by the GIL.
struct known_types {
  nb::handle array;
  std::vector<std::pair<nb::handle, const dlpack_exchange*>> torch_tensors;
  std::vector<std::pair<nb::handle, dtype>> torch_dtypes;
};

known_types& known = *new known_types;

template <class Value>
const Value* find(const std::vector<std::pair<nb::handle, Value>>& table, nb::handle key) {
  for (const auto& [object, value] : table)
    if (object.is(key))
      return &value;
  return nullptr;
}

/// From a format of the `struct` module, in the native order and alignment.
std::optional<dtype> dtype_of(std::string_view format) {
  static_assert(sizeof(long) == 8);
  constexpr std::string_view letters = "Bfe?bhHiIlLqQd";
  constexpr std::array types{dtype::u8,  dtype::f32, dtype::f16, dtype::boolean, dtype::i8,
                             dtype::i16, dtype::u16, dtype::i32, dtype::u32,     dtype::i64,
                             dtype::u64, dtype::i64, dtype::u64, dtype::f64};
  const auto at = format.size() == 1 ? letters.find(format[0]) : std::string_view::npos;
  return at < types.size() ? std::optional{types[at]} : std::nullopt;
}

/// Clears an error, unless it is one such as Ctrl-C. NumPy refuses every array of `ml_dtypes`, so
/// this must cost less than a C++ exception.
std::nullopt_t give_up() {
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0)
    throw nb::python_error{};
  PyErr_Clear();
  return std::nullopt;
}

/// A reference to `owner` must be enough to keep its memory in place.
std::optional<tensor> from_buffer(nb::object owner, bool writable) {
  Py_buffer buffer;
  if (!owner.is_valid() ||
      PyObject_GetBuffer(owner.ptr(), &buffer, writable ? PyBUF_RECORDS : PyBUF_RECORDS_RO) != 0)
    return give_up();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release{&buffer, PyBuffer_Release};
  const auto type = dtype_of(buffer.format);
  if (!type)
    return std::nullopt;
  tensor made{{buffer.buf,
               *type,
               {buffer.shape, buffer.shape + buffer.ndim},
               {buffer.strides, buffer.strides + buffer.ndim}}};
  // Each of these dtypes' sizes is a power of two.
  for (auto& stride : made.view.strides) {
    if ((stride & (buffer.itemsize - 1)) != 0)
      return std::nullopt;
    stride >>= std::countr_zero(static_cast<std::size_t>(buffer.itemsize));
  }
  made.owner = std::move(owner);
  return made;
}

/// Torch may release the GIL in any call, or run a mode's Python code.
template <class Call>
nb::object ask_torch(Call call) {
  auto* answer = park_if_ended(call);
  if (answer == nullptr)
    throw nb::python_error{};
  return nb::steal(answer);
}

nb::object attribute(nb::handle object, interned& name) {
  return ask_torch([&] { return PyObject_GetAttr(object.ptr(), name.get()); });
}

nb::object call_method(nb::handle object, interned& name) {
  return ask_torch([&] { return PyObject_CallMethodObjArgs(object.ptr(), name.get(), nullptr); });
}

std::optional<tensor> from_torch(nb::handle given, const dlpack_exchange& exchange) {
  static constinit interned is_cpu{"is_cpu"}, dtype_name{"dtype"}, is_neg{"is_neg"},
      untyped_storage{"untyped_storage"}, data_ptr{"data_ptr"}, nbytes{"nbytes"};
  if (!attribute(given, is_cpu).is(Py_True))
    return std::nullopt;
  const auto* found = find(known.torch_dtypes, attribute(given, dtype_name));
  if (found == nullptr)
    return std::nullopt;
  const auto type = *found;
  if (!call_method(given, is_neg).is(Py_False))
    return std::nullopt;
  auto storage = call_method(given, untyped_storage);
  // This gives a lazy clone memory of its own, so it comes before the description.
  const auto address = nb::cast<std::uintptr_t>(call_method(storage, data_ptr));
  const auto size = nb::cast<std::uint64_t>(call_method(storage, nbytes));
  nb::dlpack::dltensor seen;
  if (exchange.describe(given.ptr(), &seen) != 0)
    return give_up();
  if (seen.strides == nullptr || seen.dtype.bits * seen.dtype.lanes != 8 * int(size_of(type)))
    return std::nullopt;
  tensor made{{static_cast<std::byte*>(seen.data) + seen.byte_offset,
               type,
               {seen.shape, seen.shape + seen.ndim},
               {seen.strides, seen.strides + seen.ndim}}};
  hold_storage(made, std::move(storage), address, size);
  made.owner = nb::borrow(given);
  return made;
}

void add_torch_type(nb::handle type, nb::handle capsule) {
  constexpr auto name = "dlpack_exchange_api";
  if (find(known.torch_tensors, type) != nullptr || PyCapsule_IsValid(capsule.ptr(), name) == 0)
    return;
  const auto* api = static_cast<const dlpack_exchange*>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (api->major == 1 && api->describe != nullptr)
    known.torch_tensors.emplace_back(type.inc_ref(), api);
}

} // namespace

std::optional<tensor> plain_tensor(nb::handle given, bool writable) {
  try {
    if (given.type().is(known.array) || PyBytes_CheckExact(given.ptr()))
      return from_buffer(nb::borrow(given), writable);
    if (const auto* exchange = find(known.torch_tensors, given.type()))
      return from_torch(given, **exchange);
    // These can be resized or released, except under a view of ours.
    if (PyByteArray_CheckExact(given.ptr()) || PyMemoryView_Check(given.ptr()))
      return from_buffer(nb::steal(PyMemoryView_FromObject(given.ptr())), writable);
  } catch (const nb::python_error& problem) {
    if (!problem.matches(PyExc_Exception))
      throw;
  } catch (const raised&) { // NOLINT(bugprone-empty-catch): Python finds it too, and explains it.
  }
  return std::nullopt;
}

void bind_plain_tensors(nb::module_& module) {
  module.def("tensor_from", tensor_from, nb::arg(), any, nb::arg());
  module.def("set_array_type", [](nb::handle type) { known.array = type.inc_ref(); });
  module.def("add_torch_type", add_torch_type, nb::arg(), any);
  module.def("add_torch_dtype", [](nb::handle object, const std::string& name) {
    known.torch_dtypes.emplace_back(object.inc_ref(), unwrap(parse_dtype(name)));
  });
}

} // namespace towpath::python
