{{- $guards := ne .Values.mode "observe" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "holdover.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdover
  labels: {{- include "holdover.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch{{ if and $guards .Values.retryAnnotation }}, patch{{ end }}]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  {{- if $guards }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
  {{- if or $guards .Values.cleanup }}
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
  {{- /* Where the policy confines it, the agent may always take a taint off that is left from before. */}}
  {{- if or (and $guards (or .Values.taintStuckNodes .Values.admission.confineAgent)) .Values.cleanup }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
  {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdover
  labels: {{- include "holdover.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdover}
subjects:
  - {kind: ServiceAccount, name: holdover, namespace: {{ .Release.Namespace }}}
