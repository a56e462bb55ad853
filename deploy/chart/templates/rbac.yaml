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
    verbs: [list, watch{{ if and $guards .Values.retryAnnotation }}, patch{{ end }}{{ if and $guards .Values.handBackAfter }}, delete{{ end }}]
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  {{- if $guards }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create{{ if dig "staticPodDirs" true .Values.AsMap }}, list{{ end }}]
  {{- end }}
  {{- if or $guards .Values.cleanup }}
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list, create, delete]
  {{- end }}
  {{- /* Where the policy confines it, the agent may always take a taint off that is left from before. */}}
  {{- if or (and $guards (or (eq (include "holdover.softTaint" .) "true") .Values.taintStuckNodes .Values.admission.confineAgent)) .Values.cleanup }}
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "holdover.metadata" . | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "holdover.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdover}
subjects:
  - {kind: ServiceAccount, name: holdover, namespace: {{ .Release.Namespace }}}
{{- range $role, $verbs := dict "viewer" "get, list" "operator" "get, list, patch" }}
---
# For people who use `kubectl holdover`. Nobody is bound to it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdover-{{ $role }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "holdover.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [{{ $verbs }}]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
{{- end }}
