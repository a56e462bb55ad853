image:
  # `make image` builds this one. Push it to your registry, and name that here.
  repository: localhost/holdover
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# `guard` stops overlaps. `observe` only counts them. `manage` stops them, and chooses exclusive CPUs in place of
# the kubelet, whose cpuManagerPolicy must be none: see docs/manage.md.
mode: guard

# Paths on the node. For k0s and MicroK8s, see docs/kubernetes.md.
kubeletDir: /var/lib/kubelet
nriSocket: /var/run/nri/nri.sock

# Where static pods' manifests are. One that the kubelet has rejected for something that can pass is retried.
# This needs `list` on events. Empty it to turn that off.
staticPodDirs:
  - /etc/kubernetes/manifests
  - /var/lib/rancher/k3s/agent/pod-manifests
  - /var/lib/rancher/rke2/agent/pod-manifests

# Host directories that are guarded as volumes are, with all beneath them.
hostPaths: []

# Volumes that are not guarded, as globs such as pv/datasets-*.
ignoreVolumes: []

# CSI drivers that need no attaching, and still keep a single-writer volume to one node. Their volumes get no Leases.
selfFencingDrivers: [pxd.portworx.com]

# Pods that never wait, and whose open devices keep nobody waiting, as NAMESPACE/NAME globs. The agent's own are added.
exempt: ["kube-system/*"]

# Annotate a waiting pod when it can start, so that the kubelet retries at once and not within 15 s.
# This needs `patch` on pods.
retryAnnotation: true

# Taint a node holdover/draining:PreferNoSchedule while a holdover has its CPUs, devices or ports. In `manage` mode,
# also have the device plugin report a holdover's device as unhealthy.
avoidDrainingNodes: true

# Taint a node holdover/stuck:NoSchedule while it has a stuck pod, and at most this many nodes at once.
taintStuckNodes: false
maxTaintedNodes: 3

# Delete a pod that has waited this long, such as 2m, so that its ReplicaSet or StatefulSet makes one that can
# go elsewhere. A Job's pod is never deleted. This needs `delete` on pods.
handBackAfter: ""

# Refuse containers for as long as the agent is down, and not just for two minutes. With the runtime set up for it,
# also while the supervisor is: see docs/supervisor.md.
failClosed: false

# More of the agent's config, as TOML: device classes, the allow-list, stuck_after, reserved_cpus, the policy.
config: ""

# Run `holdover cleanup` on every node instead of the agent. Roll this out before you uninstall, to take
# the agent's files and probes off the nodes too.
cleanup: false

metrics:
  # On the node's network. Write "::" for IPv6, or 127.0.0.1 to keep it to the node.
  address: 0.0.0.0
  port: 9477
  # These two need the Prometheus operator.
  podMonitor: false
  alerts: false
  # The Grafana dashboard, as a ConfigMap with the label grafana_dashboard, which Grafana's sidecar loads.
  dashboard: false
  # For all three.
  labels: {}

admission:
  # Lets an agent change only its own node, that node's pods and its own Leases, and only what it has to.
  confineAgent: true
  # Warns that `terminationGracePeriodSeconds: 0` makes every delete a force delete.
  warnOnZeroGrace: false

# None, so that the agent fits on a full node, and beside it a pod that asks for a whole node
# still does. Where nodes have room, request 100m of CPU, so that a busy node cannot slow the gate down.
resources: {}
# Each run has the runtime start a process in the pod, which waits up to 15 s for the agent to be ready.
readinessProbe:
  periodSeconds: 20
  timeoutSeconds: 20
  failureThreshold: 1
livenessProbe:
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
# How many nodes are upgraded at once.
maxUnavailable: 10%
# Start a node's new pod before the old one is stopped, so that the node stays guarded. It waits on a node that has no room for it.
surge: true
# The chart's own class evicts nobody. The kubelet never evicts a system-node-critical agent, but at an
# upgrade that one preempts a pod on each node that is at maxPods.
priorityClassName: holdover
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podAnnotations: {}
podLabels: {}
