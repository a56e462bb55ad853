{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "holdover.metadata" . | nindent 2 }}
    {{- with .Values.metrics.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "holdover.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # The pod declares no port, so its target has none until this adds it.
    - relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "$1:{{ .Values.metrics.port }}"}
        - {sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:{{ .Values.metrics.port }}"}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {targetLabel: job, replacement: holdover}
{{- end }}
{{- if .Values.metrics.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "holdover.metadata" . | nindent 2 }}
    {{- with .Values.metrics.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: holdover-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- include "holdover.labels" . | nindent 4 }}
    {{- merge (dict) (.Values.metrics.labels | default dict) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  holdover.json: | {{- .Files.Get "dashboard.json" | nindent 4 }}
{{- end }}
