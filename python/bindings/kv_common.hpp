#pragma once

#include <towpath/python/bindings/pending_call.hpp>

#include <towpath/client/kv_cache.hpp>

namespace towpath::python {

using bound_cache = process_bound<kv_cache>;

inline std::size_t count_of(std::size_t blocks) {
  return blocks;
}

inline std::size_t count_of(const store_counts& counts) {
  return counts.stored;
}

inline std::size_t count_of(const kv_lease& lease) {
  return lease.blocks();
}

inline std::size_t count_of(const kv_outcome& outcome) {
  return outcome.blocks;
}

template <class T>
std::size_t count_of(const std::vector<T>& answers) {
  return answers.size();
}

/// Takes an `operation` or a `kv_transfer`.
template <class Started>
pending_call as_call(const std::shared_ptr<Started>& started) {
  const auto completion = std::make_shared<relay_completion>();
  const auto took = std::make_shared<std::atomic<double>>();
  started->on_done([completion, took, began = steady_clock::now()] {
    *took = std::chrono::duration<double>{steady_clock::now() - began}.count();
    completion->end({});
  });
  return {.operation = process_bound{std::make_shared<relay_operation>(
              completion, relay_operation::controls{[started] { started->cancel(); }})},
          .count = [work = started.get()]() -> result<std::size_t> {
            const auto& outcome = work->wait();
            return outcome ? result<std::size_t>{count_of(*outcome)} : outcome.error();
          },
          .attend = [work = started.get()](duration time) { return work->wait_for(time); },
          .seconds = took};
}

void bind_kv_requests(nb::class_<bound_cache>& cache);

} // namespace towpath::python
