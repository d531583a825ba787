#include <towpath/python/bindings/kv_arguments.hpp>

#include <cstring>
#include <utility>

namespace towpath::python {
namespace {

python_function python_tokens{"towpath._kv_arguments", "pack_tokens"};
python_function python_extra{"towpath._kv_arguments", "pack_extra"};
python_function python_keys{"towpath._kv_arguments", "key_list"};
python_function python_halves{"towpath._kv_arguments", "halves"};
python_function python_block_ids{"towpath._kv_arguments", "block_ids"};

bool is_plain_sequence(nb::handle given) {
  return PyList_CheckExact(given.ptr()) || PyTuple_CheckExact(given.ptr());
}

template <class Number>
std::optional<std::vector<Number>> numbers_in_sequence(nb::handle given) {
  const auto item = PyList_CheckExact(given.ptr()) ? PyList_GetItem : PyTuple_GetItem;
  std::vector<Number> numbers(static_cast<std::size_t>(Py_SIZE(given.ptr())));
  for (Py_ssize_t at = 0; auto& each : numbers) {
    auto* object = item(given.ptr(), at++);
    int overflow = 0;
    const auto value =
        PyLong_CheckExact(object) ? PyLong_AsLongLongAndOverflow(object, &overflow) : -1;
    if (value < 0 || !std::in_range<Number>(value))
      return std::nullopt;
    each = static_cast<Number>(value);
  }
  return numbers;
}

template <class Number, class Element>
std::optional<std::vector<Number>> numbers_in_tensor(const tensor_view& view) {
  std::vector<Number> numbers(static_cast<std::size_t>(view.shape[0]));
  const auto step = view.strides[0] * std::int64_t{sizeof(Element)};
  for (std::int64_t at = 0; auto& each : numbers) {
    Element value = 0;
    std::memcpy(&value, static_cast<const std::byte*>(view.data) + step * at++, sizeof value);
    if (std::cmp_less(value, 0) || !std::in_range<Number>(value))
      return std::nullopt;
    each = static_cast<Number>(value);
  }
  return numbers;
}

/// Empty unless it is a list, tuple or flat tensor of integers that are in range and not negative.
template <class Number>
std::optional<std::vector<Number>> plain_numbers(nb::handle given) {
  constexpr std::int64_t max_elements = 1 << 24;
  if (is_plain_sequence(given))
    return numbers_in_sequence<Number>(given);
  const auto held = plain_tensor(given, false);
  if (!held || held->view.shape.size() != 1 || held->view.shape[0] > max_elements)
    return std::nullopt;
  switch (held->view.type) {
  case dtype::i32:
    return numbers_in_tensor<Number, std::int32_t>(held->view);
  case dtype::u32:
    return numbers_in_tensor<Number, std::uint32_t>(held->view);
  case dtype::i64:
    return numbers_in_tensor<Number, std::int64_t>(held->view);
  default:
    return std::nullopt;
  }
}

kv_scope scope_from(nb::handle salt, nb::handle extra) {
  kv_scope scope{raw_from("salt", salt)};
  if (extra.is_none())
    return scope;
  if (auto text = plain_text(extra))
    scope.extra.push_back(std::move(*text));
  else
    for (const auto each : python_extra(extra))
      scope.extra.push_back(text_of(nb::borrow<nb::bytes>(each)));
  return scope;
}

void add_pair(held_layers& held, nb::handle keys, nb::handle values, bool writable) {
  const auto view_of = [&](nb::handle half) {
    return half.is_none() ? tensor_view{}
                          : held.tensors.emplace_back(tensor_from("kv", half, writable)).view;
  };
  held.layers.push_back({view_of(keys), view_of(values)});
}

/// Takes a tensor of `rank` axes, of which the fourth from the end parts the keys from the values.
bool add_stacked(held_layers& held, nb::handle given, std::size_t rank, bool writable) {
  constexpr std::int64_t max_layers = 4096;
  auto whole = plain_tensor(given, writable);
  if (!whole || whole->view.shape.size() != rank || whole->view.shape[rank - 4] != 2 ||
      whole->view.shape[0] > max_layers || !whole->view.validate() || whole->view.elements() == 0)
    return false;
  const auto add = [&held](const tensor_view& both) {
    held.layers.push_back({unwrap(both.select(0, 0)), unwrap(both.select(0, 1))});
  };
  if (rank == 4)
    add(whole->view);
  else
    for (std::int64_t layer = 0; layer < whole->view.shape[0]; ++layer)
      add(unwrap(whole->view.select(0, layer)));
  held.tensors.push_back(std::move(*whole));
  return true;
}

bool add_plain_layers(held_layers& held, nb::handle kv, bool writable) {
  if (!is_plain_sequence(kv))
    return add_stacked(held, kv, 5, writable);
  const nb::tuple layers{kv};
  held.layers.reserve(layers.size());
  held.tensors.reserve(2 * layers.size());
  for (const auto layer : layers) {
    if (!is_plain_sequence(layer)) {
      if (!add_stacked(held, layer, 4, writable))
        return false;
    } else if (const nb::tuple pair{layer}; pair.size() == 2) {
      add_pair(held, pair[0], pair[1], writable);
    } else {
      return false;
    }
  }
  return true;
}

} // namespace

kv_keys key_source::keys_for(const kv_cache& cache) const {
  return unwrap(names ? cache.engine_keys(*names, scope, relation) : cache.keys(tokens, scope));
}

key_source token_source(nb::handle tokens, nb::handle salt, nb::handle extra) {
  key_source source;
  if (auto plain = plain_numbers<token_id>(tokens)) {
    source.tokens = std::move(*plain);
  } else {
    const nb::bytes packed{python_tokens(tokens)};
    source.tokens.resize(packed.size() / sizeof(token_id));
    std::copy_n(packed.c_str(), packed.size(), reinterpret_cast<char*>(source.tokens.data()));
  }
  source.scope = scope_from(salt, extra);
  return source;
}

key_source engine_source(nb::handle keys, nb::handle parent, nb::handle salt, nb::handle extra) {
  const nb::tuple listed{is_plain_sequence(keys) ? nb::borrow(keys) : python_keys(keys)};
  key_source source;
  source.names.emplace().reserve(listed.size());
  for (const auto each : listed)
    source.names->push_back(raw_from("a key in keys", each));
  if (!parent.is_none())
    source.relation.parent = raw_from("parent", parent);
  source.scope = scope_from(salt, extra);
  return source;
}

held_layers layers_from(nb::handle kv, bool writable) {
  if (held_layers plain; add_plain_layers(plain, kv, writable))
    return plain;
  held_layers held;
  const nb::tuple halves{python_halves(kv, writable)};
  for (std::size_t at = 0; at < halves.size(); at += 2)
    add_pair(held, halves[at], halves[at + 1], writable);
  return held;
}

std::vector<std::int64_t> block_ids_from(const char* name, nb::handle given) {
  if (given.is_none())
    return {};
  auto plain = plain_numbers<std::int64_t>(given);
  return plain ? std::move(*plain)
               : nb::cast<std::vector<std::int64_t>>(python_block_ids(name, given));
}

} // namespace towpath::python
