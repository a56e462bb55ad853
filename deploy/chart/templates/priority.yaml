# The highest that is not the system's own. A critical pod would evict another from a full node at each upgrade.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: holdover
  labels: {{- include "holdover.labels" . | nindent 4 }}
value: 1000000000
preemptionPolicy: Never
