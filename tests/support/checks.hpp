#pragma once

#include <towpath/core/result.hpp>

#include <boost/test/unit_test.hpp>

#include <chrono>
#include <stdexcept>
#include <thread>

namespace towpath::test {

using namespace std::chrono_literals;

/// The value of a call that must succeed.
template <class T>
T must(result<T> outcome) {
  if (!outcome)
    throw std::runtime_error{outcome.error().message};
  return std::move(*outcome);
}

inline void must(const status& outcome) {
  if (!outcome)
    throw std::runtime_error{outcome.error().message};
}

/// Whether a call failed with `code`, and with a message that has `words`.
template <class Outcome>
boost::test_tools::predicate_result fails(const Outcome& outcome, errc code,
                                          std::string_view words = {}) {
  const auto& found = outcome.error();
  boost::test_tools::predicate_result verdict{!outcome && found.code == code &&
                                              found.message.find(words) != std::string::npos};
  if (outcome)
    verdict.message() << "it succeeded";
  else
    verdict.message() << to_string(found.code) << ": " << found.message;
  return verdict;
}

/// Waits for something that another thread or process does. The limit is only against hanging.
template <class Condition>
bool eventually(Condition holds) {
  for (const auto limit = std::chrono::steady_clock::now() + 20s; !holds();
       std::this_thread::sleep_for(1ms))
    if (std::chrono::steady_clock::now() > limit)
      return false;
  return true;
}

} // namespace towpath::test
