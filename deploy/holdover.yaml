# The chart in deploy/chart, with its default values. Set the image before you apply it.
# Do not edit: `make manifest` writes this file.
apiVersion: v1
kind: Namespace
metadata:
  name: holdover
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Source: holdover/templates/priority.yaml
# The highest that is not the system's own. A critical pod would evict another from a full node at each upgrade.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
value: 1000000000
preemptionPolicy: Never
---
# Source: holdover/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: holdover
  namespace: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
---
# Source: holdover/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: holdover
  namespace: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
data:
  config.toml: |
    [kubernetes]
    kubelet_dir = "/var/lib/kubelet"
    nri_socket = "/run/nri/nri.sock"
    host_paths = []
    ignore_volumes = []
    exempt = ["kube-system/*","holdover/holdover-*"]
    retry_annotation = true
    taint = false
    self_fencing_drivers = ["pxd.portworx.com"]
    soft_taint = true
    max_tainted_nodes = 3
    static_pod_dirs = ["/etc/kubernetes/manifests","/var/lib/rancher/k3s/agent/pod-manifests","/var/lib/rancher/rke2/agent/pod-manifests"]
    fail_closed = false
---
# Source: holdover/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [nodes, persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [resource.k8s.io]
    resources: [devicetaintrules]
    verbs: [list, create, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
# Source: holdover/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: holdover}
subjects:
  - {kind: ServiceAccount, name: holdover, namespace: holdover}
---
# Source: holdover/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdover
  namespace: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, patch, delete]
---
# Source: holdover/templates/rbac.yaml
# For people who use `kubectl holdover`. Nobody is bound to it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdover-operator
  namespace: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
# Source: holdover/templates/rbac.yaml
# For people who use `kubectl holdover`. Nobody is bound to it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: holdover-viewer
  namespace: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
---
# Source: holdover/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: holdover
  namespace: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: holdover}
subjects:
  - {kind: ServiceAccount, name: holdover, namespace: holdover}
---
# Source: holdover/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: holdover
  namespace: holdover
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: holdover
      app.kubernetes.io/instance: holdover
  updateStrategy:
    type: RollingUpdate
    # The new pod takes the connection to the runtime over from the old one.
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: holdover
        app.kubernetes.io/instance: holdover
        app.kubernetes.io/version: "0.2.0"
      annotations:
        holdover/config: "99254ace0aea83a3ba5f69d1bd0d181cb61fd28a51ea3b42d78fbb9e8209f53d"
        # A runtime that requires the plugin must be told to let a pod with this start without it.
        holdover/ungated: "true"
    spec:
      serviceAccountName: holdover
      priorityClassName: holdover
      tolerations:
        - operator: Exists
      nodeSelector: {"kubernetes.io/os":"linux"}
      hostPID: true
      # It must not depend on a network plugin, whose pod may be waiting for it.
      hostNetwork: true
      terminationGracePeriodSeconds: 30
      containers:
        - name: agent
          args:
            - agent
            - --kubernetes=guard
            - --config=/etc/holdover/config.toml
            - --node-name=$(NODE_NAME)
            - --metrics-address=0.0.0.0:9477
          # The port is not declared, or the scheduler would not put the new pod beside the old one.
          readinessProbe:
            exec: {command: [/holdover, probe, ready]}
            failureThreshold: 1
            periodSeconds: 20
            timeoutSeconds: 20
          livenessProbe:
            httpGet: {path: /healthz, port: 9477}
            failureThreshold: 6
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [/holdover, probe, replaced, --config=/etc/holdover/config.toml]}
          image: "localhost/holdover:0.2.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources: {}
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
      volumes:
        - {name: config, configMap: {name: holdover}}
        - {name: run, hostPath: {path: /run/holdover, type: DirectoryOrCreate}}
        - {name: nri, hostPath: {path: "/var/run/nri", type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
---
# Source: holdover/templates/confine-agent.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdover-confine-agent
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:holdover:holdover"
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, nodes, nodes/status]}
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: pod, expression: 'request.kind.kind == "Pod"'}
    - {name: newAnnotations, expression: 'variables.new.metadata.?annotations.orValue({})'}
    - {name: oldAnnotations, expression: 'variables.old.metadata.?annotations.orValue({})'}
    - {name: newAllocatable, expression: 'variables.new.status.?allocatable.orValue({})'}
    - {name: oldAllocatable, expression: 'variables.old.status.?allocatable.orValue({})'}
    - {name: taints, expression: '["holdover/stuck:NoSchedule", "holdover/draining:PreferNoSchedule"]'}
  validations:
    - message: holdover may change only its own node and that node's pods
      expression: >-
        request.userInfo.extra[?"authentication.kubernetes.io/node-name"].orValue([]) ==
        [variables.pod ? variables.old.spec.?nodeName.orValue("") : variables.old.metadata.name]
    - message: holdover may change no metadata but its own annotation
      expression: >-
        ["labels", "finalizers", "ownerReferences"].all(key,
          variables.new.metadata[?key] == variables.old.metadata[?key]) &&
        [variables.newAnnotations, variables.oldAnnotations].all(side, side.all(key,
          key == "holdover/retry" || variables.newAnnotations[?key] == variables.oldAnnotations[?key]))
    - message: holdover may change nothing in a spec but its own taints
      expression: >-
        [variables.new.spec, variables.old.spec].all(side, side.all(key,
          key == "taints" || variables.new.spec[?key] == variables.old.spec[?key])) &&
        variables.new.spec.?taints.orValue([]).filter(it, !(it.key + ":" + it.effect in variables.taints)) ==
        variables.old.spec.?taints.orValue([]).filter(it, !(it.key + ":" + it.effect in variables.taints))
    - message: holdover may change nothing in a status but its own condition
      expression: >-
        variables.pod || (
          [variables.new.status, variables.old.status].all(side, side.all(key,
            key in ["conditions"] || variables.new.status[?key] == variables.old.status[?key])) &&
          variables.new.status.?conditions.orValue([]).filter(it, it.type != "HoldoverStuck") ==
          variables.old.status.?conditions.orValue([]).filter(it, it.type != "HoldoverStuck"))
    - message: holdover may change what is allocatable only by lowering an extended resource
      expression: >-
        [variables.newAllocatable, variables.oldAllocatable].all(side, side.all(key,
          variables.newAllocatable[key] == variables.oldAllocatable[key] || key.contains("/") &&
          quantity(variables.newAllocatable[key]).isLessThan(quantity(variables.oldAllocatable[key]))))
---
# Source: holdover/templates/confine-agent.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: holdover-confine-objects
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:holdover:holdover"
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [devicetaintrules]}
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  variables:
    - {name: node, expression: 'request.userInfo.extra[?"authentication.kubernetes.io/node-name"].orValue([])'}
    - {name: sides, expression: '[dyn(object), dyn(oldObject)].filter(it, it != null)'}
    - {name: kind, expression: request.kind.kind}
  validations:
    - message: holdover may change only its own node's objects
      expression: >-
        variables.kind == "Pod" || variables.sides.all(it,
          variables.kind == "Lease" && it.metadata.name.matches("^taint-[0-9]+$") ||
          variables.node == [it.metadata.name.substring(it.metadata.name.indexOf(".") + 1)])
    - message: holdover may change only Leases that its own node holds
      expression: variables.kind != "Lease" || variables.sides.all(it, variables.node == [it.spec.holderIdentity])
    - message: holdover may change a DRA device only by its own taint, one device at a time
      expression: >-
        variables.kind != "DeviceTaintRule" || variables.sides.all(it,
          it.spec.taint.key == "holdover/draining" && it.spec.taint.effect == "NoSchedule" &&
          ["driver", "pool", "device"].all(key, key in it.spec.deviceSelector))
    - message: holdover may delete only its own node's pods that are pending and have a controller
      expression: >-
        variables.kind != "Pod" || variables.sides.all(it,
          variables.node == [it.spec.nodeName] && it.status.phase == "Pending" &&
          it.metadata.ownerReferences.exists(owner, owner.kind in ["ReplicaSet", "StatefulSet", "ReplicationController"]))
---
# Source: holdover/templates/confine-agent.yaml
# RBAC cannot limit `patch` to one node or one field. This does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdover-confine-agent
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: holdover-confine-agent
  validationActions: [Deny]
---
# Source: holdover/templates/confine-agent.yaml
# The same for what an agent creates and deletes.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: holdover-confine-objects
  labels:
    app.kubernetes.io/name: holdover
    app.kubernetes.io/instance: holdover
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: holdover-confine-objects
  validationActions: [Deny]
