# The chart's values in the test cluster.
image:
  pullPolicy: Never
config: |
  stuck_after = "5s"
  locked_policy = []

  [devices.slices]
  paths = ["/dev/loop0"]

  [devices.vfio]
  resource = "holdover.test/edu"
hostPaths: [/srv/guarded]
# So that an emulated node is never taken for dead.
readinessProbe:
  timeoutSeconds: 40
livenessProbe:
  failureThreshold: 30
# A test takes one node's agent away with this label.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{key: no-agent, operator: DoesNotExist}]
