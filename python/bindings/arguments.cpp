#include <towpath/python/bindings/arguments.hpp>

#include <nanobind/stl/map.h>

#include <limits>

namespace towpath::python {
namespace {

python_function python_whole{"towpath._arguments", "whole"};
python_function python_flag{"towpath._arguments", "flag"};
python_function python_optional_text{"towpath._arguments", "optional_text"};
python_function python_raw{"towpath._arguments", "raw"};
python_function python_amount{"towpath._arguments", "amount"};
python_function python_tensor{"towpath._arguments", "unusual_tensor"};
python_function current_overrides{"towpath.backends", "_current_overrides"};
python_function current_request{"towpath._request_id", "current"};

/// `getter` is a context variable's `get`, which runs no Python code.
nb::object value_of(const python_function& getter) {
  auto* value = PyObject_CallNoArgs(getter.get().ptr());
  if (value == nullptr)
    throw nb::python_error{};
  return nb::steal(value);
}

} // namespace

std::optional<std::uint32_t> plain_whole(nb::handle given) {
  if (!PyLong_CheckExact(given.ptr()))
    return std::nullopt;
  int overflow = 0;
  const auto number = PyLong_AsLongAndOverflow(given.ptr(), &overflow);
  if (number < 0 || number > std::numeric_limits<std::int32_t>::max())
    return std::nullopt;
  return static_cast<std::uint32_t>(number);
}

std::optional<std::string> plain_text(nb::handle given) {
  if (given.is_none())
    return std::string{};
  if (!PyUnicode_CheckExact(given.ptr()))
    return std::nullopt;
  Py_ssize_t size = 0;
  if (const auto* text = PyUnicode_AsUTF8AndSize(given.ptr(), &size))
    return std::string(text, static_cast<std::size_t>(size));
  PyErr_Clear();
  return std::nullopt;
}

std::uint32_t whole_from(const char* name, nb::handle given) {
  const auto plain = plain_whole(given);
  return plain ? *plain : nb::cast<std::uint32_t>(python_whole(name, given));
}

bool flag_from(const char* name, nb::handle given) {
  return PyBool_Check(given.ptr()) ? given.is(Py_True) : python_flag(name, given).is(Py_True);
}

std::string optional_text_from(const char* name, nb::handle given) {
  auto plain = plain_text(given);
  if (plain && std::ranges::all_of(*plain, [](char each) { return each >= ' ' && each <= '~'; }))
    return std::move(*plain);
  return nb::cast<std::string>(python_optional_text(name, given));
}

std::string raw_from(const char* name, nb::handle given) {
  if (PyBytes_CheckExact(given.ptr()))
    return text_of(nb::borrow<nb::bytes>(given));
  auto plain = plain_text(given);
  return plain ? std::move(*plain) : text_of(nb::bytes{python_raw(name, given)});
}

duration duration_from(const char* name, nb::handle given) {
  if (PyFloat_CheckExact(given.ptr()))
    if (const auto count = PyFloat_AsDouble(given.ptr()); count >= 0)
      return seconds(count);
  const auto whole = plain_whole(given);
  return seconds(whole ? *whole : nb::cast<double>(python_amount(name, given)));
}

duration limit_from(nb::handle given) {
  return given.is_none() ? seconds(std::numeric_limits<double>::infinity())
                         : duration_from("timeout", given);
}

tensor tensor_from(const char* name, nb::handle given, bool writable) {
  if (auto plain = plain_tensor(given, writable))
    return std::move(*plain);
  if (nb::isinstance<tensor>(given))
    return nb::cast<const tensor&>(given);
  const auto made = python_tensor(name, given, writable);
  return std::move(nb::cast<tensor&>(made));
}

std::vector<tensor> tensors_from(const char* name, nb::handle given, bool writable) {
  std::vector<tensor> tensors;
  if (!PyList_Check(given.ptr()) && !PyTuple_Check(given.ptr())) {
    tensors.push_back(tensor_from(name, given, writable));
    return tensors;
  }
  // Another thread may change a list meanwhile.
  const nb::tuple items{given};
  tensors.reserve(items.size());
  for (const auto each : items)
    tensors.push_back(tensor_from(name, each, writable));
  return tensors;
}

caller_context::caller_context() {
  if (const auto request = nb::borrow<nb::bytes>(value_of(current_request)); request.size() != 0)
    named_.emplace(text_of(request));
  if (const auto names = value_of(current_overrides); !names.is_none()) {
    auto choice = backend_choice::current();
    for (const auto& [kind, name] : nb::cast<std::map<std::string, std::string>>(names))
      choice = choice.with(kind, name);
    chosen_.emplace(std::move(choice));
  }
}

} // namespace towpath::python
