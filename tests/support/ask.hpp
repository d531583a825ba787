#pragma once

#include <support/checks.hpp>

#include <caf/scoped_actor.hpp>

namespace towpath::test {

/// The reply to a request. The limit is only against hanging.
template <class Reply, class Handle, class Request>
Reply ask(caf::scoped_actor& self, const Handle& target, Request request) {
  Reply reply;
  self->request(target, 60s, std::move(request))
      .receive([&reply](Reply& got) { reply = std::move(got); },
               [](const caf::error& cause) { throw std::runtime_error{to_string(cause)}; });
  return reply;
}

} // namespace towpath::test
