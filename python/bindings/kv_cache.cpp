#include <towpath/python/bindings/kv_common.hpp>

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cstring>

namespace towpath::python {
namespace {

using layer_list = std::vector<std::tuple<std::uint32_t, std::uint32_t, std::uint32_t>>;

kv_model make_model(const nb::bytes& name, const nb::bytes& revision, const std::string& type,
                    std::uint32_t block_tokens, const layer_list& layers) {
  kv_model model{text_of(name), text_of(revision), unwrap(parse_dtype(type)), block_tokens};
  for (const auto& [heads, key_size, value_size] : layers)
    model.layers.push_back({heads, key_size, value_size});
  return model;
}

/// With no address, it embeds a node that has `settings`.
bound_cache open_cache(const std::optional<std::string>& address, const setting_list& settings,
                       const kv_model& model, const std::string& credentials,
                       const std::string& require, std::uint32_t rank, std::uint32_t world_size,
                       bool tls) {
  const kv_cache_options options{
      .credentials = credentials, .require = require, .rank = {rank, world_size}, .tls = tls};
  const auto node = config_of(settings);
  return bound_cache{std::make_shared<kv_cache>(unwrap(without_gil([&] {
    return address ? kv_cache::connect(*address, model, options)
                   : kv_cache::embed(node, model, options);
  })))};
}

kv_scope scope_of(const nb::bytes& salt, const std::vector<nb::bytes>& extra) {
  kv_scope scope{text_of(salt)};
  for (const auto& each : extra)
    scope.extra.push_back(text_of(each));
  return scope;
}

kv_keys make_engine_keys(const bound_cache& self, const std::vector<nb::bytes>& keys,
                         const std::optional<nb::bytes>& parent, const nb::bytes& salt,
                         const std::vector<nb::bytes>& extra) {
  std::vector<std::string> names(keys.size());
  std::ranges::transform(keys, names.begin(), text_of);
  const key_relation relation{.parent = parent ? std::optional{text_of(*parent)} : std::nullopt};
  return unwrap(self.get()->engine_keys(names, scope_of(salt, extra), relation));
}

kv_keys make_keys(const bound_cache& self, const nb::bytes& packed_tokens, const nb::bytes& salt,
                  const std::vector<nb::bytes>& extra) {
  std::vector<token_id> tokens(packed_tokens.size() / sizeof(token_id));
  std::ranges::copy(std::string_view{packed_tokens.c_str(), std::span{tokens}.size_bytes()},
                    reinterpret_cast<char*>(tokens.data()));
  const auto scope = scope_of(salt, extra);
  return unwrap(without_gil([&, cache = self.get()] { return cache->keys(tokens, scope); }));
}

/// Keys and values in turn, with null for a layer that has no values.
std::vector<kv_layer> layers_of(const std::vector<std::optional<const tensor*>>& halves) {
  const auto view_of = [&halves](std::size_t at) {
    const auto* given = halves[at].value_or(nullptr);
    return given != nullptr ? given->view : tensor_view{};
  };
  std::vector<kv_layer> layers;
  for (std::size_t at = 0; at + 1 < halves.size(); at += 2)
    layers.push_back({view_of(at), view_of(at + 1)});
  return layers;
}

template <class Start>
pending_call call(const bound_cache& self, Start start) {
  return as_call(without_gil([&, cache = self.get()] {
    return std::make_shared<decltype(start(*cache))>(start(*cache));
  }));
}

} // namespace

void bind_kv_cache(nb::module_& module) {
  const nb::class_<kv_model> model{module, "Model"};
  const nb::class_<kv_keys> keys{module, "Keys"};
  const nb::class_<kv_tensors> tensors{module, "KVTensors"};
  module.def("make_model", make_model);
  module.def("kv_tensors", [](const std::vector<std::optional<const tensor*>>& halves) {
    return unwrap(kv_tensors::dense(layers_of(halves)));
  });
  module.def("kv_pages", [](const std::vector<std::optional<const tensor*>>& halves,
                            const std::vector<std::int64_t>& pages) {
    return unwrap(kv_tensors::paged(layers_of(halves))).at_pages(pages);
  });
  module.def("open_cache", open_cache, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg());
  nb::class_<bound_cache>{module, "Cache"}
      .def("keys", make_keys)
      .def("engine_keys", make_engine_keys, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("flush",
           [](const bound_cache& self, double timeout) {
             return call(self,
                         [&](kv_cache& cache) { return cache.flush_async(seconds(timeout)); });
           })
      .def("set_revision",
           [](const bound_cache& self, const nb::bytes& revision) {
             unwrap(self.get()->set_revision(text_of(revision)));
           })
      .def("lookup",
           [](const bound_cache& self, const kv_keys& wanted, double timeout) {
             return call(self, [&](kv_cache& cache) {
               return cache.lookup_async(wanted, seconds(timeout));
             });
           })
      .def("holders",
           [](const bound_cache& self, const kv_keys& wanted, double timeout) {
             const auto started = without_gil([&, cache = self.get()] {
               return std::make_shared<operation<std::vector<kv_holder>>>(
                   cache->holders_async(wanted, seconds(timeout)));
             });
             const auto outcome = [started] {
               nb::list rows;
               for (const auto& [address, blocks] : unwrap(started->wait()))
                 rows.append(nb::make_tuple(address, blocks));
               return rows;
             };
             return nb::make_tuple(as_call(started), nb::cpp_function(outcome));
           })
      .def("load",
           [](const bound_cache& self, const kv_keys& wanted, const kv_tensors& into,
              double timeout) {
             return call(self, [&](kv_cache& cache) {
               return cache.load_async(wanted, into, seconds(timeout));
             });
           })
      .def("store",
           [](const bound_cache& self, const kv_keys& wanted, const kv_tensors& from,
              double timeout) {
             return call(self, [&](kv_cache& cache) {
               return cache.store_async(wanted, from, seconds(timeout));
             });
           })
      .def("close", &bound_cache::reset);
}

} // namespace towpath::python
