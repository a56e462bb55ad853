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
    # Two agents on one node would find each other's locks taken.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ .Values.maxUnavailable }}}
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
      priorityClassName: system-node-critical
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
      terminationGracePeriodSeconds: 10
      containers:
        - name: agent
          image: {{ include "holdover.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- if .Values.cleanup }}
            - cleanup
            - --stay
            {{- else }}
            - agent
            - --kubernetes={{ .Values.mode }}
            {{- end }}
            - --config=/etc/holdover/config.toml
            - --node-name=$(NODE_NAME)
            - --metrics-address={{ contains ":" $address | ternary (printf "[%s]" $address) $address }}:{{ .Values.metrics.port }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics{{ $host }}}
            {{- toYaml .Values.readinessProbe | nindent 12 }}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics{{ $host }}}
            {{- toYaml .Values.livenessProbe | nindent 12 }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          # The default is under /dev, which is the node's.
          terminationMessagePath: /termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          # A private mount would pin whatever was mounted beneath it when the agent started.
          volumeMounts:
            - {name: config, mountPath: /etc/holdover, readOnly: true}
            - {name: run, mountPath: /run/holdover, mountPropagation: HostToContainer}
            - {name: nri, mountPath: /run/nri, mountPropagation: HostToContainer}
            - {name: cgroup, mountPath: /sys/fs/cgroup, mountPropagation: HostToContainer}
            - {name: bpf, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer}
            - {name: dev, mountPath: /dev, mountPropagation: HostToContainer}
      volumes:
        - {name: config, configMap: {name: holdover}}
        - {name: run, hostPath: {path: /run/holdover, type: DirectoryOrCreate}}
        - {name: nri, hostPath: {path: {{ dir .Values.nriSocket | quote }}, type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
