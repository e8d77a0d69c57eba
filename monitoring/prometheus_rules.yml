# Alert rules for the metrics of postgres_exporter_queries.yml.

groups:
  - name: mongo_cdc_fdw
    rules:
      # The view assigns the label "severity". The delay covers an election or a restart.
      - alert: MongoCdcProblem
        expr: mongo_cdc_alert_rows > 0
        for: 2m
        annotations:
          summary: "{{ $labels.problem }}: {{ $labels.sync }} {{ $labels.target }}"
          description: The view mongo_cdc.alerts has the details and a hint.

      - alert: MongoCdcSyncPaused
        expr: mongo_cdc_sync_paused == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "sync is paused: {{ $labels.sync }}"

      # Without metrics, the other rules would report health.
      - alert: MongoCdcMetricsMissing
        expr: absent(mongo_cdc_sync_paused)
        for: 5m
        labels:
          severity: error
        annotations:
          summary: no sync is reporting metrics
