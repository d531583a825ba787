#include <towpath/python/bindings/kv_arguments.hpp>
#include <towpath/python/bindings/kv_common.hpp>

// The KV cache's frequent calls, from their users' arguments to their result. Each has a blocking
// form, which returns a number of blocks, and one that returns the call in flight.
namespace towpath::python {
namespace {

template <bool Blocking, class Start>
auto request(const bound_cache& self, std::vector<tensor> tensors, Start start) {
  auto cache = self.get();
  auto started = [&] {
    const caller_context context;
    return without_gil([&] {
      auto made = start(*cache);
      // Another thread's `close` cancels the call only if this one lets go of the cache.
      cache = nullptr;
      if constexpr (Blocking)
        made.wait_for(wait_slice);
      return made;
    });
  }();
  const auto in_flight = [&] {
    auto call = as_call(std::make_shared<decltype(started)>(std::move(started)));
    call.bytes = rough_bytes(tensors);
    call.tensors = std::move(tensors);
    return call;
  };
  if constexpr (Blocking) {
    if (started.done())
      return count_of(unwrap(started.wait()));
    auto call = in_flight();
    block(call, relay_step::ended);
    return unwrap(call.count());
  } else {
    return in_flight();
  }
}

template <bool Blocking>
auto lookup(const bound_cache& self, const key_source& source, nb::handle timeout) {
  const auto limit = duration_from("timeout", timeout);
  return request<Blocking>(
      self, {}, [&](kv_cache& cache) { return cache.lookup_async(source.keys_for(cache), limit); });
}

template <bool Blocking>
auto lookup_tokens(const bound_cache& self, nb::handle tokens, nb::handle salt, nb::handle extra,
                   nb::handle timeout) {
  return lookup<Blocking>(self, token_source(tokens, salt, extra), timeout);
}

template <bool Blocking>
auto lookup_keys(const bound_cache& self, nb::handle keys, nb::handle salt, nb::handle extra,
                 nb::handle timeout) {
  return lookup<Blocking>(self, engine_source(keys, nb::none(), salt, extra), timeout);
}

template <bool Blocking, kv_verb Verb>
auto copy_tokens(const bound_cache& self, nb::handle tokens, nb::handle kv, nb::handle salt,
                 nb::handle extra, nb::handle timeout) {
  const auto source = token_source(tokens, salt, extra);
  auto held = layers_from(kv, Verb == kv_verb::load);
  const auto layers = unwrap(kv_tensors::dense(std::move(held.layers)));
  const auto limit = duration_from("timeout", timeout);
  return request<Blocking>(self, std::move(held.tensors), [&](kv_cache& cache) {
    if constexpr (Verb == kv_verb::load)
      return cache.load_async(source.keys_for(cache), layers, limit);
    else
      return cache.store_async(source.keys_for(cache), layers, limit);
  });
}

} // namespace

void bind_kv_requests(nb::class_<bound_cache>& cache) {
  cache.def("lookup_tokens", lookup_tokens<true>, any, any, any, any)
      .def("start_lookup_tokens", lookup_tokens<false>, any, any, any, any)
      .def("lookup_keys", lookup_keys<true>, any, any, any, any)
      .def("start_lookup_keys", lookup_keys<false>, any, any, any, any)
      .def("load_tokens", copy_tokens<true, kv_verb::load>, any, any, any, any, any)
      .def("start_load_tokens", copy_tokens<false, kv_verb::load>, any, any, any, any, any)
      .def("store_tokens", copy_tokens<true, kv_verb::store>, any, any, any, any, any)
      .def("start_store_tokens", copy_tokens<false, kv_verb::store>, any, any, any, any, any);
}

} // namespace towpath::python
