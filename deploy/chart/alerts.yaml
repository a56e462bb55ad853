groups:
  - name: holdover
    rules:
      - alert: HoldoverStuck
        expr: holdover_stuck_holds > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job or pod on {{ or $labels.node $labels.instance }} should be gone, and still keeps what it holds. See: holdover status"
          runbook: "docs/troubleshooting.md#holdoverstuck"
      - alert: HoldoverLongWait
        expr: holdover_oldest_wait_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "A job or pod on {{ or $labels.node $labels.instance }} has waited for over 15 minutes. See: holdover why NAME"
          runbook: "docs/troubleshooting.md#holdoverlongwait"
      - alert: HoldoverWaitsRunOut
        expr: increase(holdover_waits_given_up_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ or $labels.node $labels.instance }} keep giving up their waits. See: holdover events"
          runbook: "docs/troubleshooting.md#holdoverwaitsrunout"
      - alert: HoldoverGateDown
        expr: holdover_gate_connected == 0 or up{job="holdover"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ or $labels.node $labels.instance }} does not answer, or its runtime does not ask it, so new jobs and pods may be refused or unguarded. See the agent's log"
          runbook: "docs/troubleshooting.md#holdovergatedown"
      - alert: HoldoverRestarts
        expr: increase(holdover_agent_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ or $labels.node $labels.instance }} has crashed or hung, and was started again. See its log"
          runbook: "docs/troubleshooting.md#holdoverrestarts"
      - alert: HoldoverApiAway
        expr: holdover_api_connected == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ or $labels.node $labels.instance }} cannot watch pods, so new pods that share a device or volume, or need a Lease, wait"
          runbook: "docs/troubleshooting.md#holdoverapiaway"
      - alert: HoldoverOverlap
        expr: increase(holdover_overlaps_seen_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "A pod on {{ or $labels.node $labels.instance }} went ahead on what another pod or a job still had. See: holdover events"
          runbook: "docs/troubleshooting.md#holdoveroverlap"
      - alert: HoldoverLostEvents
        expr: increase(holdover_lost_events_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "The agent on {{ or $labels.node $labels.instance }} lost kernel events, and rescanned"
          runbook: "docs/troubleshooting.md#holdoverlostevents"
