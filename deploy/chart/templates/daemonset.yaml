{{- define "holdover.container" -}}
image: {{ include "holdover.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
resources: {{ toJson .Values.resources }}
securityContext:
  privileged: true
  readOnlyRootFilesystem: true
# The default is under /dev, which is the node's.
terminationMessagePath: /termination-log
terminationMessagePolicy: FallbackToLogsOnError
# A private mount would pin whatever was mounted beneath it when the agent started.
volumeMounts:
  # As a subPath it is not updated, so a pod that is being replaced keeps the config that it can read.
  - {name: config, mountPath: /etc/holdover/config.toml, subPath: config.toml, readOnly: true}
  - {name: run, mountPath: /run/holdover, mountPropagation: HostToContainer}
  - {name: nri, mountPath: /run/nri, mountPropagation: HostToContainer}
  - {name: cgroup, mountPath: /sys/fs/cgroup, mountPropagation: HostToContainer}
  - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
  - {name: dev, mountPath: /dev, mountPropagation: HostToContainer}
{{- end -}}
{{- $config := "--config=/etc/holdover/config.toml" -}}
{{- $address := .Values.metrics.address -}}
{{- $host := has $address (list "0.0.0.0" "::") | ternary "" (printf ", host: %q" $address) -}}
{{- if and .Values.failClosed (or .Values.cleanup (eq .Values.mode "observe")) }}
{{- fail "failClosed needs the agent in guard or manage mode: first stop the runtimes from requiring the plugin, then unset it" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "holdover.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "holdover.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    {{- if or .Values.cleanup (not (dig "surge" true .Values.AsMap)) }}
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.maxUnavailable }}}
    {{- else }}
    # The new pod takes the connection to the runtime over from the old one.
    rollingUpdate: {maxSurge: {{ .Values.maxUnavailable }}, maxUnavailable: 0}
    {{- end }}
  template:
    metadata:
      labels: {{- include "holdover.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        holdover/config: {{ include "holdover.config" . | sha256sum | quote }}
        # A runtime that requires the plugin must be told to let a pod with this start without it.
        holdover/ungated: "true"
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: holdover
      priorityClassName: {{ include "holdover.priorityClass" . }}
      tolerations:
        - operator: Exists
      nodeSelector: {{ toJson .Values.nodeSelector }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      hostPID: true
      # It must not depend on a network plugin, whose pod may be waiting for it.
      hostNetwork: true
      terminationGracePeriodSeconds: 30
      {{- if .Values.cleanup }}
      # The pod is ready once this has succeeded.
      initContainers:
        - name: cleanup
          args: [cleanup, {{ $config }}, --node-name=$(NODE_NAME)]
          {{- include "holdover.container" . | nindent 10 }}
      {{- end }}
      containers:
        - name: agent
          {{- if .Values.cleanup }}
          args: [cleanup, --stay, {{ $config }}]
          {{- else }}
          args:
            - agent
            - --kubernetes={{ .Values.mode }}
            - {{ $config }}
            - --node-name=$(NODE_NAME)
            - --metrics-address={{ contains ":" $address | ternary (printf "[%s]" $address) $address }}:{{ .Values.metrics.port }}
          # The port is not declared, or the scheduler would not put the new pod beside the old one.
          readinessProbe:
            exec: {command: [/holdover, probe, ready]}
            {{- toYaml .Values.readinessProbe | nindent 12 }}
          livenessProbe:
            httpGet: {path: /healthz, port: {{ .Values.metrics.port }}{{ $host }}}
            {{- toYaml .Values.livenessProbe | nindent 12 }}
          lifecycle:
            preStop:
              exec: {command: [/holdover, probe, replaced, {{ $config }}]}
          {{- end }}
          {{- include "holdover.container" . | nindent 10 }}
      volumes:
        - {name: config, configMap: {name: holdover}}
        - {name: run, hostPath: {path: /run/holdover, type: DirectoryOrCreate}}
        - {name: nri, hostPath: {path: {{ dir .Values.nriSocket | quote }}, type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
