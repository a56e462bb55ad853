{{- $class := include "holdover.priorityClass" . -}}
{{- if eq $class "holdover" -}}
# The highest that is not the system's own. A critical pod would evict another from a full node at each upgrade.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: holdover
  labels: {{- include "holdover.labels" . | nindent 4 }}
value: 1000000000
preemptionPolicy: Never
{{- else if hasPrefix "system-" $class -}}
# Some clusters, GKE's among them, admit critical pods only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "holdover.metadata" . | nindent 2 }}
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ $class }}]}
{{- end }}
