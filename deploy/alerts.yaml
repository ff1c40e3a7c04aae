groups:
  - name: dsv4-pools
    rules:
      # Both sides of a mismatch see it. Each is scored by how many servers have its cache layout,
      # with half a point more if it matches any peer. The lowest score differs from the rest.
      - record: instance:dsv4_pools_mismatch:score
        expr: >-
          max by (instance) (
            0 * (sum by (instance, layout) (sglang:dsv4_pools_peers{state="mismatched"}) > 0)
            + on (layout) group_left
            count by (layout) (count by (instance, layout) (sglang:dsv4_pools_peers))
          )
          + 0.5 * (sum by (instance) (sglang:dsv4_pools_peers{state="matching"}) > bool 0)
      - alert: Dsv4CannotPair
        expr: instance:dsv4_pools_mismatch:score == scalar(min(instance:dsv4_pools_mismatch:score))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: This server differs from its peers. Its log names the setting or the weights.
      - alert: Dsv4CorruptHandoff
        expr: sum by (instance) (increase(sglang:dsv4_pools_failed_handoffs_total{cause="checksum"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: KV arrived changed. Run dsv4-pools verify to find the server and the path.
      - alert: Dsv4FeatureOffOnSomeRanks
        expr: >-
          min by (instance, feature) (sglang:dsv4_pools_feature_active)
          < max by (instance, feature) (sglang:dsv4_pools_feature_active)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Only some ranks run this feature. The start-up line of the others says why not.
      - alert: Dsv4HandoffsFailing
        expr: sum by (instance, cause) (rate(sglang:dsv4_pools_failed_handoffs_total{cause!="aborted"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: KV transfers keep failing, for the cause in this alert's label.
      - alert: Dsv4PagesHeld
        expr: min_over_time(sglang:dsv4_pools_held_pages[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Decode has held failed requests' pages for ten minutes. A prefill's link is stuck.
      - alert: Dsv4RetractionsRecomputed
        expr: sum by (instance) (rate(sglang:dsv4_pools_retractions_total{outcome="recomputed_full"}[10m])) > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: Retracted requests do not fit in host memory. Raise --dsv4-pools-retraction-mb.
