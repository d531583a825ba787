#pragma once

#include <towpath/node/relay_options.hpp>
#include <towpath/transports/relay/fetcher.hpp>

#include <variant>

namespace towpath {

/// A relay's actors, with an actor system and a control port of their own. Destroying it stops
/// them.
class relay_stage {
public:
  struct path_wish {
    std::string name;
    /// If it is not, a transport that cannot start is left out with its reason.
    bool required = true;
  };

  using order = std::variant<relaying::put_order, relaying::get_order, relaying::allocate_order,
                             relaying::retime_order, relaying::cancel_order, relaying::drain_order>;

  static result<std::unique_ptr<relay_stage>> start(const relay_options& options,
                                                    const std::vector<path_wish>& wishes);

  virtual ~relay_stage() = default;

  /// The start of every put's metadata.
  virtual const relay_metadata& identity() const = 0;

  virtual const std::vector<std::string>& paths() const = 0;
  virtual const std::vector<std::string>& paths_left_out() const = 0;

  /// Drops the order if the relay has stopped.
  virtual void post(order next) = 0;

  virtual relaying::relay_report report(const relay_metadata& about) = 0;

  /// See `transport::poll_briefly`.
  virtual void poll_briefly(const std::function<bool()>& done) = 0;
};

} // namespace towpath
