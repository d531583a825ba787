find_package(Boost 1.74 REQUIRED)

towpath_add_layer(node
  SOURCES builtin_backends.cpp credit_service.cpp local_node.cpp node_environment.cpp
          expert_router.cpp expert_service.cpp gateway.cpp node_actors.cpp
          server.cpp slow_tiers.cpp
          cluster/advertised_address.cpp cluster/seed_list.cpp
          cluster/cluster_service.cpp cluster/etcd_client.cpp cluster/etcd_registry.cpp
          cluster/expert_agent.cpp cluster/join_target.cpp cluster/member_calls.cpp
          cluster/membership.cpp cluster/purge_keeper.cpp cluster/purge_log.cpp
          config/config_file.cpp config/node_config.cpp config/plugins.cpp config/settings.cpp
          config/tier_list.cpp
          status/http_server.cpp status/metrics.cpp status/routes.cpp status/status_document.cpp
          status/status_totals.cpp status/tenant_digests.cpp
  API expert_router.hpp local_node.hpp node_config.hpp relay_options.hpp
  USES towpath::relay towpath::kv towpath::experts
  PRIVATE sodium::sodium prometheus::prometheus $<BUILD_INTERFACE:Boost::headers>
          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

file(READ status/page.html page)
file(CONFIGURE OUTPUT generated/page.inc CONTENT "R\"page(@page@)page\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS status/page.html)
target_include_directories(towpath_node PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# Header-only, so that programs need no shared library for it.
get_target_property(toml_headers tomlplusplus::tomlplusplus INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(towpath_node SYSTEM PRIVATE ${toml_headers})
target_compile_definitions(towpath_node PRIVATE TOWPATH_VERSION="${PROJECT_VERSION}")

# Asio has fences that TSan cannot follow. No test under TSan starts the HTTP port.
if(TOWPATH_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_source_files_properties(status/http_server.cpp PROPERTIES COMPILE_OPTIONS -Wno-tsan)
endif()
