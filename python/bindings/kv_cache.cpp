#include <towpath/python/bindings/kv_arguments.hpp>
#include <towpath/python/bindings/kv_common.hpp>

#include <towpath/kv/directory/directory_protocol.hpp>
#include <towpath/kv/node_places.hpp>

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cstring>
#include <mutex>

namespace towpath::python {
namespace {

/// Heads, key size and value size; whether it keeps a state; its group and stage.
using layer_list = std::vector<
    std::tuple<std::uint32_t, std::uint32_t, std::uint32_t, bool, std::uint32_t, std::uint32_t>>;
using bound_lease = process_bound<kv_lease>;

kv_model make_model(const nb::bytes& name, const nb::bytes& revision, const std::string& type,
                    std::uint32_t block_tokens, const layer_list& layers) {
  kv_model model{text_of(name), text_of(revision), unwrap(parse_dtype(type)), block_tokens};
  for (const auto& [heads, key_size, value_size, is_state, group, stage] : layers)
    model.layers.push_back({heads, key_size, value_size,
                            is_state ? layer_kind::state_space : layer_kind::attention, 0, group,
                            stage});
  return model;
}

/// With no address, it embeds a node that has `settings`.
bound_cache open_cache(const std::optional<std::string>& address, const setting_list& settings,
                       const kv_model& model, const std::string& credentials,
                       const std::string& require, std::uint32_t rank, std::uint32_t world_size,
                       std::uint32_t stage, bool tls, const rdma_settings& rdma) {
  const kv_cache_options options{.credentials = credentials,
                                 .require = require,
                                 .rank = {rank, world_size},
                                 .tls = tls,
                                 .stage = stage,
                                 .rdma = rdma};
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
  std::copy_n(packed_tokens.c_str(), std::span{tokens}.size_bytes(),
              reinterpret_cast<char*>(tokens.data()));
  const auto scope = scope_of(salt, extra);
  return unwrap(without_gil([&, cache = self.get()] { return cache->keys(tokens, scope); }));
}

kv_keys keys_of_tokens(const bound_cache& self, nb::handle tokens, nb::handle salt,
                       nb::handle extra) {
  const auto source = token_source(tokens, salt, extra);
  return without_gil([&, cache = self.get()] { return source.keys_for(*cache); });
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

/// An operation whose outcome can be read more than once, which a lease's otherwise cannot.
template <class T>
class kept_outcome {
public:
  explicit kept_outcome(operation<T> started) : started_(std::move(started)) {}

  void cancel() { started_.cancel(); }
  bool wait_for(duration time) { return started_.wait_for(time); }
  void on_done(std::function<void()> callback) { started_.on_done(std::move(callback)); }

  result<T>& wait() {
    std::call_once(waited_, [this] { outcome_ = started_.wait(); });
    return outcome_;
  }

private:
  operation<T> started_;
  std::once_flag waited_;
  result<T> outcome_;
};

template <class T>
std::shared_ptr<kept_outcome<T>> keep(operation<T> started) {
  return std::make_shared<kept_outcome<T>>(std::move(started));
}

/// Returns the call, and a function that gives `convert` of its outcome once it has ended.
template <class Start, class Convert>
nb::tuple call_with_outcome(const bound_cache& self, Start start, Convert convert) {
  const auto started = without_gil([&, cache = self.get()] { return keep(start(*cache)); });
  const auto outcome = [started, convert] {
    auto* ended = without_gil([&started] { return &started->wait(); });
    if (!*ended)
      throw raised{ended->error()};
    return convert(**ended);
  };
  return nb::make_tuple(as_call(started), nb::cpp_function(outcome));
}

nb::tuple find_holders(const bound_cache& self, const kv_keys& wanted, double timeout) {
  return call_with_outcome(
      self, [&](kv_cache& cache) { return cache.holders_async(wanted, seconds(timeout)); },
      [](const std::vector<kv_holder>& holders) {
        nb::list rows;
        for (const auto& [address, blocks] : holders)
          rows.append(nb::make_tuple(address, blocks));
        return rows;
      });
}

nb::tuple find_sources(const bound_cache& self, const kv_keys& wanted, double timeout) {
  return call_with_outcome(
      self, [&](kv_cache& cache) { return cache.sources_async(wanted, seconds(timeout)); },
      [](const std::vector<kv_source>& sources) {
        return nb::bytes{sources.data(), sources.size()};
      });
}

/// Python numbers the tiers from 1, as for a lookup's sources.
nb::bytes places_of(const kv::node_places& found) {
  std::string places;
  for (const auto state : found.states)
    places += static_cast<char>(std::max(static_cast<int>(state) - 1, 0));
  return nb::bytes{places.data(), places.size()};
}

nb::bytes packed(std::span<const std::uint64_t> tags) {
  return nb::bytes{tags.data(), tags.size_bytes()};
}

nb::bytes tags_of(const kv_keys& keys) {
  std::vector<std::uint64_t> tags(keys.size());
  std::ranges::transform(keys.blocks(), tags.begin(), kv::tag_of);
  return packed(tags);
}

nb::tuple find_changes(const bound_cache& self, std::uint64_t cursor, double timeout) {
  return call_with_outcome(
      self,
      [&](kv_cache& cache) {
        return cache.call_async(
            {.verb = kv_verb::watch, .timeout = seconds(timeout), .cursor = cursor});
      },
      [](const kv_outcome& outcome) {
        const auto& found = *outcome.places;
        return nb::make_tuple(static_cast<std::uint64_t>(found.node), found.cursor,
                              found.has_gap == 0, packed(found.tags), places_of(found));
      });
}

nb::tuple find_places(const bound_cache& self, const kv_keys& wanted, double timeout) {
  return call_with_outcome(
      self,
      [&](kv_cache& cache) {
        return cache.call_async(
            {.verb = kv_verb::find_places, .keys = wanted, .timeout = seconds(timeout)});
      },
      [](const kv_outcome& outcome) { return places_of(*outcome.places); });
}

void note_stop(const bound_cache& self, const kv_keys& keys, std::uint8_t reason) {
  without_gil([&, cache = self.get()] { cache->note_stop(keys, stop_reason{reason}); });
}

nb::tuple contains(const bound_cache& self, const kv_keys& wanted, double timeout) {
  return call_with_outcome(
      self, [&](kv_cache& cache) { return cache.contains_async(wanted, seconds(timeout)); },
      [](const std::vector<bool>& flags) { return flags; });
}

/// A store whose outcome says whether every block was taken or already there.
nb::tuple store_all(const bound_cache& self, const kv_keys& wanted, const kv_tensors& from,
                    double timeout) {
  return call_with_outcome(
      self, [&](kv_cache& cache) { return cache.store_async(wanted, from, seconds(timeout)); },
      [](const store_counts& counts) { return counts.refused == 0; });
}

nb::tuple pin(const bound_cache& self, const kv_keys& wanted, double timeout) {
  return call_with_outcome(
      self, [&](kv_cache& cache) { return cache.pin_async(wanted, seconds(timeout)); },
      [](kv_lease& lease) { return bound_lease{std::make_shared<kv_lease>(std::move(lease))}; });
}

std::optional<std::tuple<std::string, std::string, std::uint64_t>>
connection(const bound_cache& self) {
  const auto made = without_gil([cache = self.get()] { return cache->connection(); });
  if (!made)
    return std::nullopt;
  return std::tuple{made->address, made->transport, static_cast<std::uint64_t>(made->node)};
}

} // namespace

void bind_kv_cache(nb::module_& module) {
  const nb::class_<kv_model> model{module, "Model"};
  nb::class_<kv_keys>{module, "Keys"}
      .def("__len__", &kv_keys::size)
      .def("of_group", [](const kv_keys& self, std::uint32_t group, std::size_t first,
                          std::size_t end) { return unwrap(self.of_group(group, first, end)); })
      .def("tags", tags_of)
      .def("after", &kv_keys::after)
      .def("unchained", &kv_keys::unchained);
  nb::class_<bound_lease>{module, "Lease"}
      .def_prop_ro("blocks", [](const bound_lease& self) { return self.get()->blocks(); })
      .def("release", &bound_lease::reset);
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
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  nb::class_<bound_cache> cache_class{module, "Cache"};
  bind_kv_requests(cache_class);
  cache_class.def("keys", make_keys)
      .def("keys_of_tokens", keys_of_tokens, any, any, any)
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
      .def("sources", find_sources)
      .def("holders", find_holders)
      .def("changes", find_changes)
      .def("places", find_places)
      .def("note_stop", note_stop)
      .def("contains", contains)
      .def("pin", pin)
      .def("store_all", store_all)
      .def("connection", connection)
      .def("remove",
           [](const bound_cache& self, const kv_keys& wanted, double timeout) {
             return call(self, [&](kv_cache& cache) {
               return cache.remove_async(wanted, seconds(timeout));
             });
           })
      .def("load_pinned",
           [](const bound_cache& self, const bound_lease& pinned, const kv_tensors& into,
              double timeout) {
             return call(self, [&, lease = pinned.get()](kv_cache& cache) {
               return cache.load_async(*lease, into, seconds(timeout));
             });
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
