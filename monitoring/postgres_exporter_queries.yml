# Metrics of mongo_cdc_fdw for postgres_exporter. Its role must be a member of pg_monitor.
#
#   postgres_exporter --extend.query-path=postgres_exporter_queries.yml

mongo_cdc_sync:
  query: >
    SELECT current_database() AS database, name AS sync,
      (state = 'paused')::integer AS paused,
      consistent::integer AS consistent,
      extract(epoch FROM lag)::float8 AS lag_seconds,
      extract(epoch FROM oplog_headroom)::float8 AS oplog_headroom_seconds,
      wal_held::float8 AS wal_held_bytes,
      parked_rows AS rejected_rows,
      num_records_in AS records_total,
      num_bytes_in AS bytes_total,
      num_records_in_errors AS errors_total
    FROM mongo_cdc.status
  metrics:
    - database: {usage: LABEL, description: Name of the database}
    - sync: {usage: LABEL, description: Name of the sync}
    - paused: {usage: GAUGE, description: 1 if the sync is paused}
    - consistent: {usage: GAUGE, description: 1 if the tables show a state that MongoDB had}
    - lag_seconds: {usage: GAUGE, description: Age of the last state that was applied}
    - oplog_headroom_seconds: {usage: GAUGE, description: Time until the checkpoint leaves the oplog}
    - wal_held_bytes: {usage: GAUGE, description: WAL that the replication slot retains}
    - rejected_rows: {usage: GAUGE, description: Rows in the dead-letter table}
    - records_total: {usage: COUNTER, description: Documents and change events read}
    - bytes_total: {usage: COUNTER, description: Bytes read}
    - errors_total: {usage: COUNTER, description: Rejected documents and failed attempts}

mongo_cdc_alert:
  query: >
    SELECT current_database() AS database, coalesce(sync, '') AS sync,
      coalesce(target::text, '') AS target, severity, problem, count(*) AS rows
    FROM mongo_cdc.alerts
    GROUP BY sync, target, severity, problem
  metrics:
    - database: {usage: LABEL, description: Name of the database}
    - sync: {usage: LABEL, description: Name of the sync}
    - target: {usage: LABEL, description: Name of the affected table}
    - severity: {usage: LABEL, description: Either error or warning}
    - problem: {usage: LABEL, description: Kind of problem}
    - rows: {usage: GAUGE, description: Rows of the view mongo_cdc.alerts}
