# Prometheus rules. Every replica reports the gauges of all resources, so they are taken with max or min.
groups:
  - name: fairlead
    rules:
      - alert: FairleadBalancerNotReady
        expr: max by (project, balancer) (fairlead_balancer_ready) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Run: fairlead -p {{ $labels.project }} describe loadbalancer {{ $labels.balancer }}"
      - alert: FairleadEndpointsUnhealthy
        expr: max by (project, balancer) (fairlead_endpoints{health="unhealthy"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} endpoints of {{ $labels.project }}/{{ $labels.balancer }} fail their checks"
      - alert: FairleadFailingOverRepeatedly
        expr: sum by (project, group) (increase(fairlead_failovers_total[30m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "The active machine of group {{ $labels.project }}/{{ $labels.group }} keeps changing"
      - alert: FairleadPoolNearlyFull
        expr: max by (project, pool, family) (fairlead_pool_used / fairlead_pool_size) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.project }}/{{ $labels.pool }} is {{ $value | humanizePercentage }} full"
      - alert: FairleadRequestsFailing
        expr: >-
          sum(rate(fairlead_request_duration_seconds_count{code=~"INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
          / sum(rate(fairlead_request_duration_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of API calls fail. Run: fairlead doctor"
      - alert: FairleadRefusingAtALimit
        expr: sum by (reason) (rate(fairlead_refusals_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Clients keep meeting the limit {{ $labels.reason }}"
      - alert: FairleadCloudCallsFailing
        expr: >-
          sum by (cloud) (rate(fairlead_cloud_call_duration_seconds_count{result!="ok"}[10m]))
          / sum by (cloud) (rate(fairlead_cloud_call_duration_seconds_count[10m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to cloud {{ $labels.cloud }} fail"
      - alert: FairleadWorkStuck
        expr: max by (kind) (fairlead_queue_age_seconds) > 1800
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} has had no successful pass for {{ $value | humanizeDuration }}"
      - alert: FairleadPaused
        expr: max(fairlead_paused) == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Nothing is being reconciled. Run: fairlead doctor"
      - alert: FairleadProcessNotReady
        expr: fairlead_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready, and its /readyz says why"
      - alert: FairleadGatewayMissing
        expr: absent(fairlead_watches)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No gateway is being scraped"
