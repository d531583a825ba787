// A client for the tests of real processes:
//   kv_peer ADDRESS [TRANSPORT]
// It answers each line of stdin with one line:
//   VERB PROMPT BLOCKS TIMEOUT_MS

#include <support/kv_data.hpp>

#include <towpath/client/kv_cache.hpp>
#include <towpath/core/fail.hpp>

#include <iostream>
#include <sstream>

#include <unistd.h>

namespace towpath::test {
namespace {

class peer {
public:
  explicit peer(kv_cache cache) : cache_(std::move(cache)) {}

  result<std::size_t> run(const std::string& verb, token_id number, std::size_t blocks,
                          duration timeout) {
    TOWPATH_TRY(keys, cache_.keys(prompt(number, blocks)));
    const kv_data source{small_model(), blocks * small_model().block_tokens, number};
    if (verb == "lookup")
      return cache_.lookup(keys, timeout);
    if (verb == "store" || verb == "store_held") {
      TOWPATH_TRY(counts, verb == "store"
                              ? cache_.store(keys, source.tensors(), timeout)
                              : cache_.store(std::move(held_), source.tensors(), timeout));
      return counts.stored;
    }
    if (verb == "pin" || verb == "allocate") {
      TOWPATH_TRY(lease,
                  verb == "pin" ? cache_.pin(keys, timeout) : cache_.allocate(keys, timeout));
      held_ = std::move(lease);
      return held_.blocks();
    }
    if (verb == "fork")
      return fork_a_sleeper();
    if (verb == "flush") {
      TOWPATH_CHECK(cache_.flush(timeout));
      return 0;
    }
    if (verb == "stream")
      return stream(number, blocks);
    if (verb == "churn")
      return churn(blocks, timeout);
    const kv_data loaded{small_model(), blocks * small_model().block_tokens};
    TOWPATH_TRY(count, verb == "load" ? cache_.load(keys, loaded.tensors(), timeout)
                                      : cache_.load(held_, loaded.tensors(), timeout));
    if (!loaded.equals(source, count * small_model().block_tokens))
      return fail(errc::internal, "wrong bytes");
    return count;
  }

private:
  /// A child that keeps our descriptors open, until stdin closes.
  static std::size_t fork_a_sleeper() {
    const auto child = ::fork();
    if (child != 0)
      return child;
    for (char ignored = 0; ::read(STDIN_FILENO, &ignored, 1) > 0;) {
    }
    ::_exit(0);
  }

  /// Stores prompts from `first` on until the node is gone. Returns the last that a flush covered.
  std::size_t stream(token_id first, std::size_t blocks) {
    auto flushed = first - 1;
    for (auto number = first; run("store", number, blocks, default_timeout); ++number)
      if (number % 3 == 0 && cache_.flush())
        flushed = number;
    return flushed;
  }

  /// Loads and stores a few prompts for `time`, and returns the hits.
  result<std::size_t> churn(std::size_t blocks, duration time) {
    std::size_t hits = 0;
    auto step = static_cast<token_id>(::getpid());
    for (const auto end = steady_clock::now() + time; steady_clock::now() < end;) {
      step = step * 1664525 + 1013904223;
      const auto number = 1 + (step >> 24U) % 8;
      TOWPATH_TRY(loaded, run("load", number, blocks, default_timeout));
      hits += loaded;
      // A store that is frozen past its lease is told so.
      if (const auto stored = run("store", number, blocks, default_timeout);
          !stored && stored.error().code != errc::stale_handle)
        return stored.error();
    }
    return hits;
  }

  kv_cache cache_;
  kv_lease held_;
};

template <class T>
void answer(const result<T>& outcome, const std::string& success) {
  std::cout << (outcome ? success
                        : fmt::format("{}: {}", to_string(outcome.error().code),
                                      outcome.error().message))
            << std::endl;
}

int serve_stdin(const std::string& address, const std::string& transport) {
  auto cache = kv_cache::connect(address, small_model(), {.require = transport});
  answer(cache, "connected");
  if (!cache)
    return 1;
  peer self{std::move(*cache)};
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words{line};
    std::string verb;
    token_id number = 0;
    std::size_t blocks = 0;
    int timeout_ms = 0;
    words >> verb >> number >> blocks >> timeout_ms;
    const auto outcome = self.run(verb, number, blocks, std::chrono::milliseconds{timeout_ms});
    answer(outcome, outcome ? std::to_string(*outcome) : "");
  }
  return 0;
}

} // namespace
} // namespace towpath::test

int main(int argc, char** argv) {
  return argc == 2 || argc == 3 ? towpath::test::serve_stdin(argv[1], argc == 3 ? argv[2] : "") : 2;
}
