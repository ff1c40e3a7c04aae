# Each rule fires for the ill server, and not for the well one.
rule_files: [../../deploy/alerts.yaml]
tests:
  # The only prefill has another layout, so neither decode matches any peer.
  - interval: 1m
    input_series:
      - {series: 'sglang:dsv4_pools_peers{instance="ill",layout="b",state="matching"}', values: 0x30}
      - {series: 'sglang:dsv4_pools_peers{instance="ill",layout="b",state="mismatched"}', values: 2x30}
      - {series: 'sglang:dsv4_pools_peers{instance="well",layout="a",state="matching"}', values: 0x30}
      - {series: 'sglang:dsv4_pools_peers{instance="well",layout="a",state="mismatched"}', values: 1x30}
      - {series: 'sglang:dsv4_pools_peers{instance="also-well",layout="a",state="matching"}', values: 0x30}
      - {series: 'sglang:dsv4_pools_peers{instance="also-well",layout="a",state="mismatched"}', values: 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: Dsv4CannotPair
        exp_alerts:
          - exp_labels: {instance: ill, severity: critical}
            exp_annotations:
              summary: This server differs from its peers. Its log names the setting or the weights.
  # One of two prefills has other weights.
  - interval: 1m
    input_series:
      - {series: 'sglang:dsv4_pools_peers{instance="ill",layout="a",state="matching"}', values: 0x30}
      - {series: 'sglang:dsv4_pools_peers{instance="ill",layout="a",state="mismatched"}', values: 1x30}
      - {series: 'sglang:dsv4_pools_peers{instance="well",layout="a",state="matching"}', values: 1x30}
      - {series: 'sglang:dsv4_pools_peers{instance="well",layout="a",state="mismatched"}', values: 0x30}
      - {series: 'sglang:dsv4_pools_peers{instance="decode",layout="a",state="matching"}', values: 1x30}
      - {series: 'sglang:dsv4_pools_peers{instance="decode",layout="a",state="mismatched"}', values: 1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: Dsv4CannotPair
        exp_alerts:
          - exp_labels: {instance: ill, severity: critical}
            exp_annotations:
              summary: This server differs from its peers. Its log names the setting or the weights.
  # Two models are served, and nothing is wrong.
  - interval: 1m
    input_series:
      - {series: 'sglang:dsv4_pools_peers{instance="well",layout="a",state="matching"}', values: 1x30}
      - {series: 'sglang:dsv4_pools_peers{instance="well",layout="a",state="mismatched"}', values: 0x30}
      - {series: 'sglang:dsv4_pools_peers{instance="other-model",layout="b",state="matching"}', values: 1x30}
      - {series: 'sglang:dsv4_pools_peers{instance="other-model",layout="b",state="mismatched"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: Dsv4CannotPair
        exp_alerts: []
  - interval: 1m
    input_series:
      - {series: 'sglang:dsv4_pools_failed_handoffs_total{instance="ill",cause="checksum"}', values: 0x15 1x15}
      - {series: 'sglang:dsv4_pools_failed_handoffs_total{instance="well",cause="checksum"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: Dsv4CorruptHandoff
        exp_alerts:
          - exp_labels: {instance: ill, severity: critical}
            exp_annotations:
              summary: KV arrived changed. Run dsv4-pools verify to find the server and the path.
  - interval: 1m
    input_series:
      - {series: 'sglang:dsv4_pools_feature_active{instance="ill",feature="host",dp_rank="0"}', values: 1x30}
      - {series: 'sglang:dsv4_pools_feature_active{instance="ill",feature="host",dp_rank="1"}', values: 0x30}
      - {series: 'sglang:dsv4_pools_feature_active{instance="well",feature="host",dp_rank="0"}', values: 0x30}
      - {series: 'sglang:dsv4_pools_feature_active{instance="well",feature="host",dp_rank="1"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: Dsv4FeatureOffOnSomeRanks
        exp_alerts:
          - exp_labels: {instance: ill, feature: host, severity: warning}
            exp_annotations:
              summary: Only some ranks run this feature. The start-up line of the others says why not.
  - interval: 1m
    input_series:
      - {series: 'sglang:dsv4_pools_failed_handoffs_total{instance="ill",cause="timeout"}', values: 0+10x30}
      - {series: 'sglang:dsv4_pools_failed_handoffs_total{instance="well",cause="timeout"}', values: 0+1x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: Dsv4HandoffsFailing
        exp_alerts:
          - exp_labels: {instance: ill, cause: timeout, severity: warning}
            exp_annotations:
              summary: KV transfers keep failing, for the cause in this alert's label.
  - interval: 1m
    input_series:
      - {series: 'sglang:dsv4_pools_held_pages{instance="ill"}', values: 5x30}
      - {series: 'sglang:dsv4_pools_held_pages{instance="well"}', values: 5x14 0 5x15}
    alert_rule_test:
      - eval_time: 20m
        alertname: Dsv4PagesHeld
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations:
              summary: Decode has held failed requests' pages for ten minutes. A prefill's link is stuck.
  - interval: 1m
    input_series:
      - {series: 'sglang:dsv4_pools_retractions_total{instance="ill",outcome="recomputed_full"}', values: 0+1x30}
      - {series: 'sglang:dsv4_pools_retractions_total{instance="well",outcome="recomputed_full"}', values: 2x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: Dsv4RetractionsRecomputed
        exp_alerts:
          - exp_labels: {instance: ill, severity: info}
            exp_annotations:
              summary: Retracted requests do not fit in host memory. Raise --dsv4-pools-retraction-mb.
