#pragma once

#include <towpath/experts/numerics.hpp>
#include <towpath/experts/router/host_link.hpp>

#include <set>

namespace towpath::detail::experts {

struct replica {
  host_link* link;
  /// With the numerics of the expert's first replica, which are the usual ones.
  agreement agrees;
  /// Whether it is a `foreign_worker`.
  bool foreign = false;
  /// A hash of its numerics id, or of the usual one if that gives the same bits.
  std::uint64_t numerics = 0;

  bool gives_usual_bits(dtype activations) const { return covers(agrees, activations); }
};

struct route {
  /// Zero if no host has ever had the expert.
  std::uint64_t fingerprint = 0;
  std::vector<replica> replicas;
};

/// Who serves each expert. It never changes, so calls read it with no lock.
struct route_table {
  /// `hidden` is zero until a host has been reached.
  model_identity model;
  /// By the layer's position in the model's, and then by the expert.
  std::vector<route> routes;
  std::vector<std::shared_ptr<host_link>> links;
  /// What is wrong with the other hosts, for errors.
  std::string problems;
  /// Whether calls wait, because the router has yet to settle on a model's weights.
  bool starting = true;

  /// Of the weights and the numerics that serve each expert now. Zero if a `foreign_worker` is the
  /// usual replica of one, since its weights are not known.
  std::uint64_t digest = 0;
  /// How often the digest has changed.
  std::uint64_t changes = 0;
  /// Whether a call may get other bits than the digest stands for, from a last resort.
  bool has_last_resorts = false;

  /// Null if the model has no such expert.
  const route* find(expert_id id) const;

  /// One expert of each host that has only some files, whose `outline` says nothing of weights.
  std::vector<expert_id> samples_of_partial_hosts() const;

  /// Sets the three fields above, once the routes are complete.
  void seal(const route_table& previous);
};

/// The weights and numerics that a router has settled on, which outlive the hosts that had them.
class weight_ledger {
public:
  /// An empty `name` takes any model.
  explicit weight_ledger(std::string name) : wanted_name_(std::move(name)) {}

  /// Adds a host's experts to `table`, unless it has other weights for any of them.
  status admit(const std::shared_ptr<host_link>& link, const catalogue& offer, route_table& table);

  /// The same for a `foreign_worker`, after all hosts. It settles nothing: its numerics are the
  /// usual ones only for experts that no host has ever had, and no earlier worker has.
  status admit_foreign(const std::shared_ptr<host_link>& link, const catalogue& offer,
                       route_table& table);

  /// Holds all hosts to an engine's own checkpoint from now on. It changes nothing, and says how
  /// they differ, if the weights that are settled are others.
  status require(const catalogue& own);

  /// Whether a worker that was compared on no expert now shares one with a host.
  bool can_compare_anew(const catalogue& offer) const;

  /// Why an admitted host is only a last resort for some calls. Empty if it is for none.
  std::string why_standby(const catalogue& offer) const;

  /// With no replicas yet.
  route_table empty_table() const;

  void clear() { *this = weight_ledger{wanted_name_}; }

private:
  struct known_expert {
    std::uint64_t fingerprint;
    std::string numerics;
    std::uint64_t hash;
  };

  status check(const catalogue& offer) const;
  bool is_the_model(const model_identity& model) const;
  bool fits(std::uint64_t fingerprint) const;

  /// For an expert that has been admitted.
  const std::string& usual_numerics(expert_id id) const;

  std::string wanted_name_;
  model_identity model_;
  /// The model's fingerprint and its outline, as far as they are known.
  std::set<std::uint64_t> fingerprints_;
  std::map<expert_id, known_expert> known_;
  /// The checkpoint that was required, if any, and the fingerprints of some of its experts.
  std::string own_name_;
  std::map<expert_id, std::uint64_t> own_;
  /// For experts that only foreign workers have had.
  std::map<expert_id, std::string> foreign_numerics_;
};

} // namespace towpath::detail::experts
