# Rules for Prometheus. Add this file to its `rule_files`.
groups:
  - name: ray-pg-resize
    rules:
      - alert: PlacementGroupWaitsLong
        expr: max by (SessionName, Group) (ray_pg_resize_group_wait_seconds) > 1800
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.Group }} has waited for room for over half an hour."
          description: "`ray-pg-resize explain` says why."
      - alert: PlacementGroupKeepsLosingBundles
        expr: sum by (SessionName, Group) (increase(ray_pg_resize_group_losses{Event!="MOVED"}[30m])) > 20
        labels: {severity: warning}
        annotations:
          summary: "Over 20 bundles of {{ $labels.Group }} were preempted or lost in half an hour."
          description: "`ray-pg-resize history` says for whom."
      - alert: ResizeServiceIsSilent
        # It has reported in the last hour, and the cluster still does.
        expr: >-
          count by (SessionName) (last_over_time(ray_pg_resize_groups[1h]))
          and count by (SessionName) (ray_resources)
          unless count by (SessionName) (ray_pg_resize_groups)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The ray-pg-resize service has stopped reporting."
          description: "`ray-pg-resize check` starts it, or says why it cannot."
      - alert: ManyPlacementGroupRecords
        expr: max by (SessionName) (ray_pg_resize_gcs_records) > 8000
        labels: {severity: warning}
        annotations:
          summary: "Ray's list of placement groups will fail at 10,000 records."
          description: "Start the head with a larger RAY_MAX_LIMIT_FROM_DATA_SOURCE."
