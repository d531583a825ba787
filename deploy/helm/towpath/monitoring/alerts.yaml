# Give each cluster a scrape job of its own, with "towpath" in its name.
groups:
  - name: towpath-nodes
    rules:
      - alert: TowpathClusterDown
        expr: max by (namespace, job) (up{job=~".*towpath.*"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No node of {{ $labels.job }} answers.
          description: Engines recompute every prompt. Read the nodes' logs, and check that port 7412 is open to Prometheus.
      - alert: TowpathNodeDown
        expr: up{job=~".*towpath.*"} == 0 and on (job) up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          description: Its blocks are misses, and engines that know no other node have no cache. Read its log.
      - alert: TowpathNodeNotReady
        expr: towpath_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is stuck starting or stopping."
          description: Its log says what it waits for.
      - alert: TowpathNodeRestarts
        expr: count by (namespace, job, instance) (count_over_time(towpath_node_info[1h])) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had {{ $value }} runs in an hour."
          description: If its log gives no reason, the kernel has probably killed it. Raise its memory limit.
      - alert: TowpathClusterSplit
        expr: towpath_cluster_members < on (job) group_left () sum by (job) (towpath_ready)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not hear from all nodes that are ready."
          description: Check that all have the same credentials, and reach each other on TCP 7411 and 7413-7417.
      - alert: TowpathTierDown
        expr: towpath_kv_tier_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.tier }} tier of {{ $labels.instance }} fails or has no room.
          description: The node passes it over. `towpath status` gives the problem.
      - alert: TowpathDamagedBlocks
        expr: increase(towpath_checksum_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Blocks on {{ $labels.instance }} have failed their checksums.
          description: They were misses, and no engine used them. Check the machine's disks and memory.
      - alert: TowpathWarning
        # A kind has no series until it first occurs, so its first count is no increase.
        expr: |
          increase(towpath_warnings_total[15m]) > 0
            or (towpath_warnings_total unless towpath_warnings_total offset 15m)
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} warns of {{ $labels.kind }}."
          description: "`towpath status` has the message, which names the way out."

  - name: towpath-cache
    rules:
      # The rules on shares of lookups need one block a second, so that a few requests cannot fire them.
      - alert: TowpathHitRateFell
        expr: |
          1 - sum by (namespace, job, model) (rate(towpath_kv_missed_blocks_total[15m]))
                / (sum by (namespace, job, model) (rate(towpath_kv_lookup_blocks_total[15m])) > 1)
            < 0.5 * (1 - sum by (namespace, job, model) (rate(towpath_kv_missed_blocks_total[6h]))
                           / sum by (namespace, job, model) (rate(towpath_kv_lookup_blocks_total[6h])))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The hit rate of {{ $labels.model }} has fallen by over half, to {{ $value | humanizePercentage }}.
          description: See why blocks missed. If they were never seen, the prompts or the engines' settings have changed.
      - alert: TowpathCacheTooSmall
        expr: |
          sum by (namespace, job) (rate(towpath_kv_missed_blocks_total{reason="evicted"}[30m]))
            / (sum by (namespace, job) (rate(towpath_kv_lookup_blocks_total[30m])) > 1) > 0.2
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the blocks that are looked up had been evicted."
          description: The sizing curve shows what more memory, disks or members would give.
      - alert: TowpathTenantQuotaTooSmall
        expr: |
          sum by (namespace, job, tenant) (rate(towpath_kv_missed_blocks_total{reason="evicted"}[30m]))
            / (sum by (namespace, job, tenant) (rate(towpath_kv_lookup_blocks_total[30m])) > 1) > 0.2
            and on (job, tenant) towpath_kv_tenant_used_bytes / (towpath_kv_tenant_quota_bytes > 0) > 0.9
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The tenant "{{ $labels.tenant }}" is at its quota, and loses hits to evictions.
          description: Raise its quota, unless that is what the quota is for.
      - alert: TowpathBlocksOutOfReach
        expr: |
          sum by (namespace, job) (rate(towpath_kv_missed_blocks_total{reason=~"holder_lost|timed_out"}[10m]))
            / (sum by (namespace, job) (rate(towpath_kv_lookup_blocks_total[10m])) > 1) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the blocks that are looked up are on a lost or slow holder."
          description: Look for absent members and slow tiers, and check that engines reach TCP 7411 and 7413-7417 of every node.
      - alert: TowpathSlowLoads
        expr: |
          histogram_quantile(0.99, sum by (namespace, job, instance, transport, le)
            (rate(towpath_transport_latency_seconds_bucket{operation="load"}[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of the loads from {{ $labels.instance }} over {{ $labels.transport }} take more than a second.
          description: Check its network and processors. Over tcp, `towpath backends` says why RDMA is not used.
      - alert: TowpathStoresWait
        expr: towpath_credit_waiters > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Stores on {{ $labels.instance }} keep waiting for room.
          description: Leases hold its memory, or its disk is too slow. Raise `memory` or `client_write_limit`.
      - alert: TowpathHungClient
        expr: towpath_kv_quarantined_bytes > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A hung client holds {{ $value | humanize1024 }}B of {{ $labels.instance }}.
          description: The memory comes back when that engine resumes or ends.
      - alert: TowpathMissingRanks
        expr: towpath_kv_group_missing_workers > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The group {{ $labels.group }} on {{ $labels.instance }} lacks {{ $value }} of its ranks.
          description: It gets no hits. Give all ranks of an engine the same node.
      - alert: TowpathPlacementFails
        expr: rate(towpath_kv_placement_failures_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Blocks keep failing to move between {{ $labels.instance }} and other members.
          description: A restart would lose its blocks. Check that members reach each other on TCP 7413-7417.
