groups:
  - name: csi2q
    rules:
      # Unlike increase(csi2q_alerts_total), this sees an alert that precedes the first scrape.
      - alert: Csi2qImpostor
        expr: time() - max_over_time(csi2q_last_impostor_timestamp_seconds[15m]) < 900
        labels:
          severity: critical
        annotations:
          summary: Another transmitter is using the MAC address of {{ $labels.device }}.

      - alert: Csi2qSourceSilent
        expr: csi2q_source_last_frame_age_seconds > 120 and csi2q_source_up == 1
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.source }} has given no frame for over 2 minutes."

      - alert: Csi2qSourceDown
        expr: csi2q_source_up == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.source }} has ended or failed."

      - alert: Csi2qWatchDown
        expr: up{job="csi2q"} == 0 or absent(up{job="csi2q"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: csi2q watch does not answer, so spoofing may go unreported.

      # An impostor can keep an address unverified by sending weak frames.
      - alert: Csi2qDeviceUnverified
        expr: >-
          increase(csi2q_verdicts_total{verdict="unknown", device!="unknown"}[10m]) > 0
          unless ignoring (verdict) increase(csi2q_verdicts_total{verdict!="unknown"}[10m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} is transmitting, and cannot be verified."

      - alert: Csi2qDeviceDrifting
        expr: csi2q_drift_ratio > 0.5
        for: 6h
        labels:
          severity: info
        annotations:
          summary: The scores of {{ $labels.device }} have moved over halfway to its threshold.

      - alert: Csi2qDatagramsDropped
        expr: increase(csi2q_skipped_frames_total{reason="dropped"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.source }} receives more datagrams than can be verified."

      - alert: Csi2qOutputFailing
        expr: csi2q_output_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.output }} output of csi2q watch cannot be written.
