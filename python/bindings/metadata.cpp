#include <towpath/python/bindings/metadata.hpp>

#include <towpath/python/bindings/arguments.hpp>

#include <cstring>

namespace towpath::python {
namespace {

constinit interned text_key{"towpath"}, address_key{"address"}, info_key{"transfer_info"},
    size_key{"size"}, tensors_key{"tensors"}, dtype_key{"dtype"}, shape_key{"shape"};

python_function python_text{"towpath._relay_arguments", "metadata_text"};
python_function python_check{"towpath._relay_arguments", "check_unaltered"};

nb::object made(PyObject* object) {
  if (object == nullptr)
    throw nb::python_error{};
  return nb::steal(object);
}

nb::object string_of(std::string_view text) {
  return made(PyUnicode_FromStringAndSize(text.data(), std::ssize(text)));
}

nb::handle name_of(dtype type) {
  static constinit std::array<PyObject*, 256> names{};
  auto& name = names[static_cast<std::uint8_t>(type)];
  if (name == nullptr)
    name = string_of(to_string(type)).release().ptr();
  return name;
}

template <class Item, class Convert>
nb::object list_of(const std::vector<Item>& items, Convert convert) {
  auto list = made(PyList_New(std::ssize(items)));
  for (Py_ssize_t at = 0; const auto& each : items)
    PyList_SetItem(list.ptr(), at++, convert(each).release().ptr());
  return list;
}

void set(const nb::dict& fields, interned& key, nb::handle value) {
  if (PyDict_SetItem(fields.ptr(), key.get(), value.ptr()) != 0)
    throw nb::python_error{};
}

/// Null unless `fields` is a plain dictionary that has the key. All of these take null too.
PyObject* field(PyObject* fields, interned& key) {
  return fields != nullptr && PyDict_CheckExact(fields) ? PyDict_GetItem(fields, key.get())
                                                        : nullptr;
}

/// Empty unless it is a plain string.
std::string_view view_of(PyObject* given) {
  if (given == nullptr || !PyUnicode_CheckExact(given))
    return {};
  Py_ssize_t size = 0;
  if (const auto* text = PyUnicode_AsUTF8AndSize(given, &size))
    return {text, static_cast<std::size_t>(size)};
  PyErr_Clear();
  return {};
}

bool is_number(PyObject* given, std::int64_t expected) {
  int overflow = 0;
  return given != nullptr && PyLong_CheckExact(given) && expected >= 0 &&
         PyLong_AsLongLongAndOverflow(given, &overflow) == expected;
}

template <class Item, class Test>
bool is_list(PyObject* given, const std::vector<Item>& expected, Test matches) {
  if (given == nullptr || !(PyList_CheckExact(given) || PyTuple_CheckExact(given)) ||
      Py_SIZE(given) != std::ssize(expected))
    return false;
  const auto item = PyList_CheckExact(given) ? PyList_GetItem : PyTuple_GetItem;
  for (Py_ssize_t at = 0; const auto& each : expected)
    if (!matches(item(given, at++), each))
      return false;
  return true;
}

/// For text that has been parsed, in which only a capital lacks this bit.
bool has_capitals(std::string_view text) {
  constexpr std::uint64_t bits = 0x2020202020202020;
  auto common = bits;
  for (std::size_t at = 0; at < text.size(); at += sizeof common) {
    std::uint64_t word = 0;
    std::memcpy(&word, text.data() + std::min(at, text.size() - sizeof word), sizeof word);
    common &= word;
  }
  return common != bits;
}

/// Whether the fields beside the text are plainly those of `describe`.
bool is_plainly(PyObject* given, const relay_metadata& metadata) {
  return view_of(field(given, address_key)) == metadata.address &&
         is_number(field(field(given, info_key), size_key),
                   static_cast<std::int64_t>(metadata.bytes())) &&
         is_list(field(given, tensors_key), metadata.tensors,
                 [](PyObject* fields, const tensor_description& each) {
                   return view_of(field(fields, dtype_key)) == to_string(each.type) &&
                          is_list(field(fields, shape_key), each.shape, is_number);
                 });
}

} // namespace

nb::dict describe(const relay_metadata& metadata) {
  const auto describe_tensor = [](const tensor_description& each) {
    nb::dict fields;
    set(fields, dtype_key, name_of(each.type));
    set(fields, shape_key,
        list_of(each.shape, [](std::int64_t size) { return made(PyLong_FromLongLong(size)); }));
    return fields;
  };
  const nb::dict transfer_info;
  set(transfer_info, size_key, made(PyLong_FromUnsignedLongLong(metadata.bytes())));
  nb::dict all;
  set(all, text_key, string_of(metadata.serialize()));
  set(all, address_key, string_of(metadata.address));
  set(all, info_key, transfer_info);
  set(all, tensors_key, list_of(metadata.tensors, describe_tensor));
  return all;
}

relay_metadata metadata_from(nb::handle given) {
  const auto text = view_of(field(given.ptr(), text_key));
  auto metadata =
      unwrap(text.empty() ? relay_metadata::parse(text_of(nb::bytes{python_text(given)}))
                          : relay_metadata::parse(text));
  // Receivers size their tensors by the other fields, so those must not lie. The parser also reads
  // capital digits, which `describe` never writes.
  if (text.empty() || has_capitals(text) || !is_plainly(given.ptr(), metadata))
    python_check(given, describe(metadata));
  return metadata;
}

void bind_metadata(nb::module_& module) {
  module.def(
      "check_metadata", [](nb::handle given) { metadata_from(given); }, any);
}

} // namespace towpath::python
