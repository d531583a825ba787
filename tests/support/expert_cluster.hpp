#pragma once

#include <support/checks.hpp>
#include <support/temporary_folder.hpp>
#include <support/variant.hpp>

#include <towpath/experts/expert_hosts.hpp>
#include <towpath/experts/experts_options.hpp>
#include <towpath/experts/host/loader.hpp>
#include <towpath/experts/router/local_forward.hpp>
#include <towpath/node/builtin_backends.hpp>
#include <towpath/node/server.hpp>
#include <towpath/testing/random_batch.hpp>
#include <towpath/testing/random_checkpoint.hpp>

namespace towpath::test {

/// A small checkpoint, and real nodes in this process that host it over the variant's transport.
struct expert_cluster {
  static constexpr detail::experts::random_model small{
      .layers = 2, .experts = 6, .hidden = 48, .intermediate = 40};

  expert_cluster() {
    register_builtin_backends();
    must(save_checkpoint(random_checkpoint(small), folder.path()));
    model = must(detail::experts::hosted_model::open({}, random_checkpoint(small)));
    weights = must(model.load(must(model.choose({}))));
  }

  std::unique_ptr<server> start(expert_settings settings = {},
                                const std::string& listen = "127.0.0.1:0") const {
    settings.checkpoint = settings.checkpoint.empty() ? folder.path() : settings.checkpoint;
    settings.name = "m";
    return must(server::start({.listen = listen,
                               .memory = 1 << 20,
                               .credentials = test_credentials(),
                               .experts = settings,
                               .tls = variant() == "tls"},
                              server::reach::control_port));
  }

  static std::string transport() { return variant() == "tls" ? "tcp" : variant(); }

  static experts_options options() {
    return {.credentials = test_credentials(),
            .require = transport(),
            .tls = variant() == "tls",
            .connect_timeout = 60s};
  }

  /// Whether every bit of a batch's output equals that of a computation with no host.
  status check_bits(const detail::experts::random_batch& done) const {
    auto expected = done.out;
    auto views = done.views;
    views.out.data = expected.data();
    detail::experts::engine cores{model.source->shape(), model.kernel, 1};
    byte_buffer scratch;
    must(forward_locally(cores, weights, views, scratch));
    return expected == done.out ? status{} : error{errc::internal, "other bits"};
  }

  temporary_folder folder;
  detail::experts::hosted_model model;
  detail::experts::expert_map weights;
};

} // namespace towpath::test
