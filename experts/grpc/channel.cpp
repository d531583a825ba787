#include <towpath/experts/grpc/channel.hpp>

#ifdef TOWPATH_GRPC_LIBRARY
#include <towpath/experts/grpc/port.hpp>
#include <towpath/experts/grpc/rpc.hpp>
#include <towpath/experts/grpc/worker.hpp>
#endif

namespace towpath::detail::experts {

backend grpc_backend() {
  backend described{.kind = "channel", .name = grpc_name, .operations = {{"forward", {}}}};
#ifdef TOWPATH_GRPC_LIBRARY
  described.implementation = expert_channel{open_grpc_port, make_grpc_worker};
  described.operations["forward"].probe = rpc::why_missing;
#else
  described.unavailable = "this build has no gRPC; build with TOWPATH_GRPC=ON";
#endif
  return described;
}

result<expert_channel> grpc_channel() {
  return backend_registry::global().implementation<expert_channel>(
      {"channel", "forward"}, backend_choice::current_or("channel", grpc_name));
}

} // namespace towpath::detail::experts
