#pragma once

// For the tests of the clients' threads, which start no actor system.

#include <support/checks.hpp>

#include <towpath/client/backends.hpp>
#include <towpath/control/client_environment.hpp>
#include <towpath/transports/transport.hpp>

#include <atomic>
#include <future>
#include <map>

namespace towpath::test {

/// Control ports for transports that have been started. They answer on a thread of their own.
class stand_in_ports final : public control_client {
public:
  ~stand_in_ports() override {
    answering_ = nullptr;
    for (const auto& [address, each] : hosts_)
      each.path->stop();
  }

  void add(const std::string& address, const std::string& name,
           const std::shared_ptr<transport>& path) {
    const std::lock_guard lock{mutex_};
    hosts_.emplace(address, host{name, path});
  }

  void stop(const std::string& address) {
    const std::lock_guard lock{mutex_};
    hosts_.extract(address).mapped().path->stop();
  }

  void call(const std::string& address, control::request request, duration,
            control::responder then) override {
    answering_->post([=, this] { then(answer(address, request)); });
  }

private:
  struct host {
    std::string transport_name;
    std::shared_ptr<transport> path;
  };

  result<control::reply> answer(const std::string& address, const control::request& request) {
    const std::lock_guard lock{mutex_};
    const auto found = hosts_.find(address);
    if (found == hosts_.end())
      return error{errc::unreachable, "it is down"};
    const auto* attach = std::get_if<control::attach>(&request);
    if (attach == nullptr)
      return control::list_expert_hosts::reply{{"", "m"}};
    if (attach->transport != found->second.transport_name)
      return error{errc::no_capable_backend, "it has another transport"};
    const auto invited = found->second.path->invite();
    return invited ? result<control::reply>{invited->ticket} : invited.error();
  }

  std::mutex mutex_;
  std::map<std::string, host> hosts_;
  std::shared_ptr<executor> answering_ = make_thread_executor();
};

inline client_environment environment_of(std::shared_ptr<stand_in_ports> ports) {
  return {steady_clock::now,
          std::move(ports),
          [](const std::string& name) { return make_transport(name, {}); },
          make_thread_executor,
          {"shm", "tcp"}};
}

/// Threads that repeat a step until this ends, or until it fails.
class repeaters {
public:
  ~repeaters() {
    stopping_ = true;
    for (auto& each : threads_)
      if (const auto outcome = each.get(); !outcome)
        BOOST_ERROR(outcome.error().message);
  }

  void add(std::size_t count, const std::function<status(std::uint32_t turn)>& step) {
    for (; count > 0; --count)
      threads_.push_back(std::async(std::launch::async, [this, step] {
        status outcome;
        while (outcome && !stopping_)
          outcome = step(++turns_);
        return outcome;
      }));
  }

  void wait_for_more_turns() const {
    BOOST_CHECK(eventually([this, until = turns_ + 20] { return turns_ >= until; }));
  }

private:
  std::atomic<bool> stopping_{false};
  std::atomic<std::uint32_t> turns_{0};
  std::vector<std::future<status>> threads_;
};

} // namespace towpath::test
