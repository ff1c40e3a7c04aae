groups:
  - name: dsv4-pools
    rules:
      - alert: Dsv4CannotPair
        expr: max by (instance) (sglang:dsv4_pools_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: This server refuses every peer. Its log names the setting that differs.
      - alert: Dsv4CorruptHandoff
        expr: sum by (instance) (increase(sglang:dsv4_pools_failed_handoffs_total{cause="checksum"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: KV arrived changed. Run dsv4-pools verify to find the server and the path.
      - alert: Dsv4PeerRefused
        expr: sum by (instance) (increase(sglang:dsv4_pools_refused_peers_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A peer has another cache layout. Run dsv4-pools check --live on the router.
      - alert: Dsv4HandoffsFailing
        expr: sum by (instance, cause) (rate(sglang:dsv4_pools_failed_handoffs_total{cause!="aborted"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Handoffs keep failing, for the cause in this alert's label.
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
