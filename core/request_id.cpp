#include <towpath/core/request_id.hpp>

#include <towpath/core/os/per_thread.hpp>

#include <utility>

namespace towpath {
namespace {

constexpr std::size_t max_bytes = 128;

std::string& current_id() {
  return per_thread<std::string, scoped_request_id>();
}

} // namespace

scoped_request_id::scoped_request_id(std::string_view id)
    : previous_(std::exchange(current_id(), std::string{id.substr(0, max_bytes)})) {}

scoped_request_id::~scoped_request_id() {
  current_id() = std::move(previous_);
}

const std::string& scoped_request_id::current() {
  return current_id();
}

} // namespace towpath
