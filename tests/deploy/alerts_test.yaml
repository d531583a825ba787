# For `promtool test rules`. Each case lists all alerts that fire, so a rule must also stay quiet
# in the others' cases, and for the healthy node or model beside the faulty one.
rule_files: [../../deploy/helm/towpath/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: nodes that do not answer
    interval: 1m
    input_series:
      - {series: 'up{job="llm/towpath", instance="a"}', values: 1x9 0x20}
      - {series: 'up{job="llm/towpath", instance="b"}', values: 1x19 0x10}
      - {series: 'up{job="other", instance="c"}', values: 0x30}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, instance, model, tenant) (ALERTS{alertstate="firing"})', eval_time: 14m}
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="TowpathNodeDown", instance="a"}', value: 1}]
      - expr: *firing
        eval_time: 26m
        exp_samples: [{labels: '{alertname="TowpathClusterDown"}', value: 1}]

  - name: a rolling restart is quiet, and a split or a stuck start is not
    interval: 1m
    input_series:
      - {series: 'towpath_ready{job="towpath", instance="a"}', values: 1 0 0 1x40}
      - {series: 'towpath_ready{job="towpath", instance="b"}', values: 1 1 1 0 0 1x40}
      - {series: 'towpath_ready{job="towpath", instance="c"}', values: 1x9 0x30}
      - {series: 'towpath_cluster_members{job="towpath", instance="a"}', values: 3 1 1 2 2 3x4 2x30}
      - {series: 'towpath_cluster_members{job="towpath", instance="b"}', values: 3 2 2 1 1 3x4 1x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 12m}
      - expr: *firing
        eval_time: 26m
        exp_samples:
          - {labels: '{alertname="TowpathClusterSplit", instance="b"}', value: 1}
          - {labels: '{alertname="TowpathNodeNotReady", instance="c"}', value: 1}

  - name: a node that keeps restarting
    interval: 1m
    input_series:
      - {series: 'towpath_node_info{instance="a", incarnation="1"}', values: 1 stale}
      - {series: 'towpath_node_info{instance="a", incarnation="2"}', values: _x5 1 stale}
      - {series: 'towpath_node_info{instance="a", incarnation="3"}', values: _x10 1 stale}
      - {series: 'towpath_node_info{instance="a", incarnation="4"}', values: _x15 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m}
      - expr: *firing
        eval_time: 16m
        exp_samples: [{labels: '{alertname="TowpathNodeRestarts", instance="a"}', value: 1}]
      - {expr: *firing, eval_time: 70m}

  - name: faults that last, beside short ones
    interval: 1m
    input_series:
      - {series: 'towpath_kv_tier_up{instance="a", tier="s3"}', values: 0x20}
      - {series: 'towpath_kv_tier_up{instance="b", tier="s3"}', values: 1x17 0x2}
      - {series: 'towpath_credit_waiters{instance="a"}', values: 2x20}
      - {series: 'towpath_credit_waiters{instance="b"}', values: 0x17 2x2}
      - {series: 'towpath_kv_quarantined_bytes{instance="a"}', values: 3145728x20}
      - {series: 'towpath_kv_quarantined_bytes{instance="b"}', values: 0x17 4096x2}
      - {series: 'towpath_kv_group_missing_workers{instance="a", group="g"}', values: 1x20}
      - {series: 'towpath_kv_group_missing_workers{instance="b", group="g"}', values: 0x10 1x9}
      - {series: 'towpath_kv_placement_failures_total{instance="a"}', values: 0+1x20}
      - {series: 'towpath_kv_placement_failures_total{instance="b"}', values: 0x17 5x2}
      - {series: 'towpath_checksum_failures_total{instance="a"}', values: 0x17 1x2}
      - {series: 'towpath_checksum_failures_total{instance="b"}', values: 7x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TowpathTierDown", instance="a"}', value: 1}
          - {labels: '{alertname="TowpathStoresWait", instance="a"}', value: 1}
          - {labels: '{alertname="TowpathHungClient", instance="a"}', value: 1}
          - {labels: '{alertname="TowpathMissingRanks", instance="a"}', value: 1}
          - {labels: '{alertname="TowpathPlacementFails", instance="a"}', value: 1}
          - {labels: '{alertname="TowpathDamagedBlocks", instance="a"}', value: 1}
    alert_rule_test:
      - alertname: TowpathHungClient
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A hung client holds 3MiB of a.
              description: The memory comes back when that engine resumes or ends.

  - name: a warning fires at its first count and at later ones
    interval: 1m
    input_series:
      - {series: 'towpath_warnings_total{instance="a", kind="shortage"}', values: _x20 1x29 2x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 21m
        exp_samples: &warned [{labels: '{alertname="TowpathWarning", instance="a"}', value: 1}]
      - {expr: *firing, eval_time: 45m}
      - {expr: *firing, eval_time: 51m, exp_samples: *warned}

  - name: a hit rate that falls, beside one that was always low and a model with few lookups
    interval: 1m
    input_series:
      - {series: 'towpath_kv_lookup_blocks_total{model="fell"}', values: 0+1000x160}
      - {series: 'towpath_kv_missed_blocks_total{model="fell", reason="never_seen"}', values: 0+200x120 24900+900x39}
      - {series: 'towpath_kv_lookup_blocks_total{model="low"}', values: 0+1000x160}
      - {series: 'towpath_kv_missed_blocks_total{model="low", reason="never_seen"}', values: 0+950x160}
      - {series: 'towpath_kv_lookup_blocks_total{model="quiet"}', values: 0+10x160}
      - {series: 'towpath_kv_missed_blocks_total{model="quiet", reason="never_seen"}', values: 0x120 10+10x39}
    promql_expr_test:
      - {expr: *firing, eval_time: 130m}
      - expr: *firing
        eval_time: 155m
        exp_samples: [{labels: '{alertname="TowpathHitRateFell", model="fell"}', value: 1}]
    alert_rule_test:
      - alertname: TowpathHitRateFell
        eval_time: 155m
        exp_alerts:
          - exp_labels: {model: fell, severity: warning}
            exp_annotations:
              summary: The hit rate of fell has fallen by over half, to 10%.
              description: See why blocks missed. If they were never seen, the prompts or the engines' settings have changed.

  - name: evictions that cost hits, with and without a full quota
    interval: 1m
    input_series:
      - {series: 'towpath_kv_lookup_blocks_total{tenant="full"}', values: 0+1000x70}
      - {series: 'towpath_kv_missed_blocks_total{tenant="full", reason="evicted"}', values: 0+400x70}
      - {series: 'towpath_kv_tenant_used_bytes{tenant="full"}', values: 99x70}
      - {series: 'towpath_kv_tenant_quota_bytes{tenant="full"}', values: 100x70}
      - {series: 'towpath_kv_lookup_blocks_total{tenant="roomy"}', values: 0+1000x70}
      - {series: 'towpath_kv_missed_blocks_total{tenant="roomy", reason="evicted"}', values: 0+400x70}
      - {series: 'towpath_kv_tenant_used_bytes{tenant="roomy"}', values: 10x70}
      - {series: 'towpath_kv_tenant_quota_bytes{tenant="roomy"}', values: 100x70}
      - {series: 'towpath_kv_lookup_blocks_total{tenant="content"}', values: 0+1000x70}
      - {series: 'towpath_kv_missed_blocks_total{tenant="content", reason="evicted"}', values: 0+10x70}
      - {series: 'towpath_kv_tenant_used_bytes{tenant="content"}', values: 99x70}
      - {series: 'towpath_kv_tenant_quota_bytes{tenant="content"}', values: 100x70}
    promql_expr_test:
      - {expr: *firing, eval_time: 55m}
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="TowpathCacheTooSmall"}', value: 1}
          - {labels: '{alertname="TowpathTenantQuotaTooSmall", tenant="full"}', value: 1}

  - name: holders that are lost or slow
    interval: 1m
    input_series:
      - {series: 'towpath_kv_lookup_blocks_total{model="m"}', values: 0+1000x25}
      - {series: 'towpath_kv_missed_blocks_total{model="m", reason="holder_lost"}', values: 0+40x25}
      - {series: 'towpath_kv_missed_blocks_total{model="m", reason="timed_out"}', values: 0+40x25}
      - {series: 'towpath_transport_latency_seconds_bucket{instance="a", operation="load", le="1"}', values: 0+95x25}
      - {series: 'towpath_transport_latency_seconds_bucket{instance="a", operation="load", le="3"}', values: 0+100x25}
      - {series: 'towpath_transport_latency_seconds_bucket{instance="a", operation="load", le="+Inf"}', values: 0+100x25}
      - {series: 'towpath_transport_latency_seconds_bucket{instance="b", operation="load", le="1"}', values: 0+999x25}
      - {series: 'towpath_transport_latency_seconds_bucket{instance="b", operation="load", le="3"}', values: 0+1000x25}
      - {series: 'towpath_transport_latency_seconds_bucket{instance="b", operation="load", le="+Inf"}', values: 0+1000x25}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m}
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="TowpathBlocksOutOfReach"}', value: 1}
          - {labels: '{alertname="TowpathSlowLoads", instance="a"}', value: 1}
