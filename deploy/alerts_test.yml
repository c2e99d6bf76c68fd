# Run with: promtool test rules alerts_test.yml
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: an impostor fires once seen, survives a restart, and expires
    interval: 1m
    input_series:
      - series: csi2q_last_impostor_timestamp_seconds{device="printer"}
        values: 0x29 1800x3 0x30
      - series: csi2q_last_impostor_timestamp_seconds{device="lamp"}
        values: _x30 1790x30
    alert_rule_test:
      - { eval_time: 29m, alertname: Csi2qImpostor }
      - eval_time: 40m
        alertname: Csi2qImpostor
        exp_alerts:
          - exp_labels: { device: printer, severity: critical }
            exp_annotations: { summary: Another transmitter is using the MAC address of printer. }
          - exp_labels: { device: lamp, severity: critical }
            exp_annotations: { summary: Another transmitter is using the MAC address of lamp. }
      - { eval_time: 46m, alertname: Csi2qImpostor }

  - name: a source is either silent or down
    interval: 1m
    input_series:
      - { series: 'csi2q_source_last_frame_age_seconds{source="hall"}', values: 0+60x5 }
      - { series: 'csi2q_source_up{source="hall"}', values: 1x5 }
      - { series: 'csi2q_source_last_frame_age_seconds{source="roof"}', values: 0+60x5 }
      - { series: 'csi2q_source_up{source="roof"}', values: 1 0x4 }
    alert_rule_test:
      - { eval_time: 2m, alertname: Csi2qSourceSilent }
      - eval_time: 3m
        alertname: Csi2qSourceSilent
        exp_alerts:
          - exp_labels: { source: hall, severity: warning }
            exp_annotations: { summary: hall has given no frame for over 2 minutes. }
      - eval_time: 3m
        alertname: Csi2qSourceDown
        exp_alerts:
          - exp_labels: { source: roof, severity: warning }
            exp_annotations: { summary: roof has ended or failed. }

  - name: a restart is not an outage
    interval: 1m
    input_series:
      - { series: 'up{job="csi2q"}', values: 1 0 1 1 0x5 }
    alert_rule_test:
      - { eval_time: 1m, alertname: Csi2qWatchDown }
      - eval_time: 7m
        alertname: Csi2qWatchDown
        exp_alerts:
          - exp_labels: { job: csi2q, severity: critical }
            exp_annotations: { summary: "csi2q watch does not answer, so spoofing may go unreported." }

  - name: only an enrolled device without any other verdict is unverified
    interval: 1m
    input_series:
      - { series: 'csi2q_verdicts_total{device="printer", verdict="unknown"}', values: 0+1x40 }
      - { series: 'csi2q_verdicts_total{device="printer", verdict="genuine"}', values: 5x40 }
      - { series: 'csi2q_verdicts_total{device="printer", verdict="impostor"}', values: 0x40 }
      - { series: 'csi2q_verdicts_total{device="lamp", verdict="unknown"}', values: 0+1x40 }
      - { series: 'csi2q_verdicts_total{device="lamp", verdict="genuine"}', values: 0+1x40 }
      - { series: 'csi2q_verdicts_total{device="unknown", verdict="unknown"}', values: 0+9x40 }
    alert_rule_test:
      - { eval_time: 20m, alertname: Csi2qDeviceUnverified }
      - eval_time: 35m
        alertname: Csi2qDeviceUnverified
        exp_alerts:
          - exp_labels: { device: printer, verdict: unknown, severity: warning }
            exp_annotations: { summary: "printer is transmitting, and cannot be verified." }

  - name: drift, drops and failing outputs fire when they last
    interval: 1m
    input_series:
      - { series: 'csi2q_drift_ratio{device="printer"}', values: 0.6x370 }
      - { series: 'csi2q_drift_ratio{device="lamp"}', values: 0.4x370 }
      - { series: 'csi2q_skipped_frames_total{source="hall", reason="dropped"}', values: 0+50x20 }
      - { series: 'csi2q_skipped_frames_total{source="roof", reason="dropped"}', values: 0 50x20 }
      - { series: 'csi2q_output_up{output="state"}', values: 0x20 }
      - { series: 'csi2q_output_up{output="syslog"}', values: 0 0 1x20 }
    alert_rule_test:
      - eval_time: 365m
        alertname: Csi2qDeviceDrifting
        exp_alerts:
          - exp_labels: { device: printer, severity: info }
            exp_annotations: { summary: The scores of printer have moved over halfway to its threshold. }
      - eval_time: 15m
        alertname: Csi2qDatagramsDropped
        exp_alerts:
          - exp_labels: { source: hall, reason: dropped, severity: warning }
            exp_annotations: { summary: hall receives more datagrams than can be verified. }
      - eval_time: 15m
        alertname: Csi2qOutputFailing
        exp_alerts:
          - exp_labels: { output: state, severity: warning }
            exp_annotations: { summary: The state output of csi2q watch cannot be written. }
