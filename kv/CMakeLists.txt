towpath_add_layer(kv
  SOURCES codec.cpp kv_keys.cpp kv_model.cpp kv_pools.cpp kv_tensors.cpp protocol.cpp
          client/block_geometry.cpp client/call_gpus.cpp client/client_actor.cpp
          client/client_session.cpp client/cluster_session.cpp client/link_table.cpp
          client/client_leases.cpp client/node_operation.cpp client/node_requests.cpp
          client/node_transfers.cpp client/kv_driver.cpp client/page_copy.cpp
          client/page_overlap.cpp
          directory/directory.cpp directory/directory_protocol.cpp directory/holder_map.cpp
          directory/directory_announcements.cpp directory/lost_keys.cpp directory/tag_set.cpp
          leader/expiry.cpp leader/flush_queue.cpp leader/key_table.cpp leader/leader.cpp
          leader/leader_state.cpp leader/lease_table.cpp leader/load_queue.cpp
          leader/namespace_table.cpp leader/prefix_index.cpp leader/purges.cpp leader/slow_tier.cpp
          leader/slow_tier_orders.cpp leader/store_queue.cpp leader/tier_health.cpp
          leader/tier_stack.cpp leader/worker_groups.cpp leader/clock_watch.cpp
          leader/flush_accounts.cpp leader/lone_parts.cpp leader/slow_tier_flushes.cpp
          leader/change_feed.cpp leader/idle_times.cpp leader/slow_tier_sharing.cpp
          leader/tenant_table.cpp
          leader/figures/activity_history.cpp leader/figures/hit_figures.cpp
          leader/figures/lookup_ledger.cpp
          leader/placement/block_reader.cpp leader/placement/evacuation.cpp
          leader/placement/handovers.cpp leader/placement/hot_prefixes.cpp
          leader/placement/intake.cpp leader/placement/neighbours.cpp leader/placement/overflow.cpp
          leader/placement/placement.cpp leader/placement/placement_protocol.cpp
          leader/placement/read_plan.cpp
          leader/sizing/hit_curve.cpp leader/sizing/sampled_stack.cpp
          leader/policy/block_class.cpp
          leader/policy/eviction_policy.cpp leader/policy/learned_policy.cpp
          leader/policy/lru_policy.cpp leader/policy/reuse_model.cpp
          tiers/carry_out.cpp tiers/checked_medium.cpp tiers/inventory_fit.cpp tiers/object_format.cpp
          tiers/object_medium.cpp tiers/storage_tier.cpp tiers/tier_registry.cpp
          tiers/disk/block_file.cpp tiers/disk/direct_read.cpp tiers/disk/disk_file.cpp
          tiers/disk/kept_files.cpp
          tiers/disk/disk_format.cpp tiers/disk/disk_medium.cpp tiers/disk/disk_tier.cpp
          tiers/disk/disk_flags.cpp tiers/disk/gds_file.cpp
          tiers/memory/memory_store.cpp tiers/memory/memory_tier.cpp
          tiers/s3/aws_config.cpp tiers/s3/key_cache.cpp tiers/s3/key_services.cpp
          tiers/s3/key_sources.cpp tiers/s3/s3_errors.cpp
          tiers/s3/s3_client.cpp tiers/s3/s3_flags.cpp tiers/s3/s3_target.cpp tiers/s3/s3_tier.cpp
  API kv_call.hpp kv_client_actor.hpp kv_keys.hpp kv_model.hpp kv_pools.hpp kv_tensors.hpp
      block_space.hpp kv_connection.hpp kv_worker_actor.hpp medium.hpp object_medium.hpp
      stop_reason.hpp storage_settings.hpp tier_quotas.hpp
  USES towpath::control
  PRIVATE sodium::sodium uring::uring pugixml::pugixml
          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_include_directories(towpath_kv SYSTEM PRIVATE ${ROBIN_MAP_INCLUDE_DIR})
