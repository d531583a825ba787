#include <towpath/python/bindings/arguments.hpp>
#include <towpath/python/bindings/metadata.hpp>
#include <towpath/python/bindings/pending_call.hpp>

#include <towpath/core/fail.hpp>
#include <towpath/core/os/unique_fd.hpp>

#include <sys/eventfd.h>

namespace towpath::python {
namespace {

/// Tells an event loop which operations have moved on, so that no thread of ours needs the GIL.
struct notifier {
  struct queue {
    void push(std::uint64_t token) {
      const std::lock_guard lock{mutex};
      if (signal && tokens.empty())
        ::eventfd_write(signal.get(), 1);
      tokens.push_back(token);
    }

    /// Made once an event loop asks for it.
    unique_fd signal;
    std::mutex mutex;
    std::vector<std::uint64_t> tokens;
  };

  int descriptor() const {
    const std::lock_guard lock{shared->mutex};
    if (!shared->signal)
      shared->signal = unique_fd{::eventfd(shared->tokens.size(), EFD_CLOEXEC | EFD_NONBLOCK)};
    if (!shared->signal)
      throw raised{fail_errno(errc::io, "cannot create an eventfd")};
    return shared->signal.get();
  }

  std::vector<std::uint64_t> take() const {
    const std::lock_guard lock{shared->mutex};
    if (eventfd_t ignored = 0; shared->signal && !shared->tokens.empty())
      ::eventfd_read(shared->signal.get(), &ignored);
    return std::exchange(shared->tokens, {});
  }

  std::shared_ptr<queue> shared = std::make_shared<queue>();
};

relay_step step_of(bool ended) {
  return ended ? relay_step::ended : relay_step::admitted;
}

void notify(const pending_call& call, bool ended, const notifier& listener, std::uint64_t token) {
  call.operation.get()->completion().when(step_of(ended),
                                          [queue = listener.shared, token] { queue->push(token); });
}

claim make_claim(const notifier& listener, std::uint64_t token) {
  return {{nullptr, [queue = listener.shared, token](void*) { queue->push(token); }}};
}

std::vector<nb::object> take_tensors(const pending_call& call, bool writable) {
  const auto lent = call.operation.get()->completion().take_tensors();
  std::vector<nb::object> tensors;
  tensors.reserve(lent.views.size());
  for (const auto& view : lent.views)
    tensors.push_back(export_tensor(view, lent.lease, writable));
  return tensors;
}

template <class Action>
auto released(const pending_call& call, Action action) {
  const auto operation = call.operation.get();
  return without_gil([&] { return action(*operation); });
}

void set_timeout(pending_call& call, nb::handle timeout) {
  const auto limit = limit_from(timeout);
  if (!has_reached(call, relay_step::ended))
    released(call, [limit](relay_operation& each) { each.set_timeout(limit); });
}

/// The whole of `Operation.wait`.
/// Saves an await of a call that is there already its coroutine. Raises the call's error.
bool has_succeeded(pending_call& call, relay_step step, nb::handle timeout) {
  static_cast<void>(limit_from(timeout));
  if (!is_there_in_this_turn(call, step))
    return false;
  check(call);
  return true;
}

void finish(pending_call& call, nb::handle timeout) {
  const auto limit = limit_from(timeout);
  if (!has_reached(call, relay_step::ended))
    block(call, relay_step::ended, limit);
  check(call);
}

} // namespace

void bind_operation(nb::module_& module) {
  static_cast<void>(nb::class_<claim>{module, "Claim"});
  nb::class_<notifier>{module, "Notifier"}
      .def(nb::init<>())
      .def("fileno", &notifier::descriptor)
      .def("claim", make_claim)
      .def("take", &notifier::take);
  module.def("drop_ended", drop_ended);
  nb::class_<pending_call>{module, "Call"}
      .def("reached",
           [](pending_call& self, bool ended) { return has_reached(self, step_of(ended)); })
      .def(
          "has_succeeded",
          [](pending_call& self, bool ended, nb::handle timeout) {
            return has_succeeded(self, step_of(ended), timeout);
          },
          nb::arg(), any)
      .def("linger", [](pending_call& self, bool ended) { return linger(self, step_of(ended)); })
      .def("wait",
           [](pending_call& self, bool ended, double time) {
             const bool reached = released(self, [&](relay_operation& each) {
               return each.wait_for(step_of(ended), seconds(time));
             });
             let_go(self);
             return reached;
           })
      .def("block",
           [](pending_call& self) {
             block(self, relay_step::ended);
             check(self);
           })
      .def("end", end)
      .def("finish", finish, any)
      .def("set_timeout", set_timeout, any)
      .def("cancel",
           [](const pending_call& self) {
             released(self, [](relay_operation& each) { each.cancel(); });
           })
      .def("check", check)
      .def("seconds",
           [](const pending_call& self) { return self.seconds ? self.seconds->load() : 0; })
      .def("count", [](const pending_call& self) { return unwrap(self.count()); })
      .def("metadata",
           [](const pending_call& self) { return describe(self.operation.get()->metadata()); })
      .def("notify", notify)
      .def("take_tensors", take_tensors);
}

} // namespace towpath::python
