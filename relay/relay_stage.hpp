#pragma once

#include <towpath/relay/fetcher.hpp>
#include <towpath/relay/relay_options.hpp>

#include <variant>

namespace towpath {

/// A relay's actors, with an actor system and a control port of their own. Destroying it stops
/// them.
class relay_stage {
public:
  struct path_choice {
    std::string name;
    /// If it is not, a transport that cannot start is left out with its reason.
    bool required = true;
    /// If it is empty, the registry has the transport.
    transport_factory make;
  };

  using order = std::variant<detail::relay::put_order, detail::relay::get_order,
                             detail::relay::allocate_order, detail::relay::retime_order,
                             detail::relay::cancel_order, detail::relay::drain_order>;

  static result<std::unique_ptr<relay_stage>> start(const relay_options& options,
                                                    const std::vector<path_choice>& choices);

  virtual ~relay_stage() = default;

  /// The start of every put's metadata.
  virtual const relay_metadata& identity() const = 0;

  virtual const std::vector<std::string>& paths() const = 0;
  virtual const std::vector<std::string>& paths_left_out() const = 0;

  /// Drops the order if the relay has stopped.
  virtual void post(order next) = 0;

  virtual detail::relay::relay_report report(const relay_metadata& about) = 0;

  /// See `transport::poll_briefly`.
  virtual void poll_briefly(const std::function<bool()>& done) = 0;
};

} // namespace towpath
