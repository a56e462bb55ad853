# Has the Node Health Check operator repair a node that stays stuck. It needs that operator, and a remediation
# operator whose template is named below. A reboot ends every pod on the node, so the time is long.
apiVersion: remediation.medik8s.io/v1alpha1
kind: NodeHealthCheck
metadata:
  name: holdover-stuck
spec:
  selector:
    matchExpressions:
      - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
  unhealthyConditions:
    - {type: HoldoverStuck, status: "True", duration: 30m}
  # When a file server hangs, many nodes are stuck at once, and rebooting them would not help.
  maxUnhealthy: 2
  remediationTemplate:
    apiVersion: self-node-remediation.medik8s.io/v1alpha1
    kind: SelfNodeRemediationTemplate
    namespace: self-node-remediation
    name: self-node-remediation-automatic-strategy-template
