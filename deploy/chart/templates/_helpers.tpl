{{- define "holdover.selector" -}}
app.kubernetes.io/name: holdover
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "holdover.labels" -}}
{{ include "holdover.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* A node has one agent, so a cluster has one release, and its objects have fixed names. */}}
{{- define "holdover.metadata" -}}
name: holdover
namespace: {{ .Release.Namespace }}
labels: {{- include "holdover.labels" . | nindent 2 }}
{{- end }}

{{- define "holdover.image" -}}
{{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
{{- end }}

{{/* `helm upgrade --reuse-values` leaves out a value that the earlier release did not have. */}}
{{- define "holdover.softTaint" -}}
{{ dig "avoidDrainingNodes" true .Values.AsMap }}
{{- end }}

{{- define "holdover.priorityClass" -}}
{{ .Values.priorityClassName | default "holdover" }}
{{- end }}

{{- define "holdover.config" -}}
{{- with .Values.config }}{{ . }}
{{ end -}}
[kubernetes]
kubelet_dir = {{ .Values.kubeletDir | toJson }}
nri_socket = {{ printf "/run/nri/%s" (base .Values.nriSocket) | toJson }}
host_paths = {{ .Values.hostPaths | toJson }}
ignore_volumes = {{ .Values.ignoreVolumes | toJson }}
exempt = {{ append .Values.exempt (printf "%s/holdover-*" .Release.Namespace) | toJson }}
retry_annotation = {{ .Values.retryAnnotation }}
taint = {{ .Values.taintStuckNodes }}
self_fencing_drivers = {{ dig "selfFencingDrivers" (list "pxd.portworx.com") .Values.AsMap | toJson }}
soft_taint = {{ include "holdover.softTaint" . }}
max_tainted_nodes = {{ .Values.maxTaintedNodes | default 3 | int }}
{{- if hasKey .Values "staticPodDirs" }}
static_pod_dirs = {{ .Values.staticPodDirs | toJson }}
{{- end }}
{{- with .Values.handBackAfter }}
hand_back_after = {{ toJson . }}
{{- end }}
fail_closed = {{ .Values.failClosed }}
{{- end }}
