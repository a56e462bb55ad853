{{- define "holdover.unmark" -}}
name: holdover-unmark
annotations:
  helm.sh/hook: post-delete{{ if eq .Values.mode "observe" }},post-upgrade{{ end }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end -}}
# When no agent is left that writes to its node, this takes the condition and the taints off every node.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "holdover.unmark" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "holdover.unmark" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [deletecollection]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "holdover.unmark" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdover-unmark}
subjects:
  - {kind: ServiceAccount, name: holdover-unmark, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "holdover.unmark" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [deletecollection]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "holdover.unmark" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdover-unmark}
subjects:
  - {kind: ServiceAccount, name: holdover-unmark, namespace: {{ .Release.Namespace }}}
{{- range $hook := eq .Values.mode "observe" | ternary (list "post-delete" "post-upgrade") (list "post-delete") }}
{{- with $ }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: holdover-unmark{{ if eq $hook "post-upgrade" }}-observe{{ end }}
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: {{ $hook }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
spec:
  activeDeadlineSeconds: 240
  template:
    metadata:
      annotations:
        holdover/ungated: "true"
    spec:
      serviceAccountName: holdover-unmark
      restartPolicy: OnFailure
      tolerations:
        - operator: Exists
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      hostNetwork: true
      containers:
        - name: unmark
          image: {{ include "holdover.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [cleanup, --all-nodes{{ if eq $hook "post-upgrade" }}, --keep-leases{{ end }}]
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}
{{- end }}
