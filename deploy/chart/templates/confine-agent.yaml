{{- define "holdover.policy" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .name }}
  labels: {{- include "holdover.labels" .top | nindent 4 }}
spec:
  policyName: {{ .name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .name }}
  labels: {{- include "holdover.labels" .top | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConditions:
    - name: agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .top.Release.Namespace }}:holdover"
{{- end -}}
{{- $node := `request.userInfo.extra[?"authentication.kubernetes.io/node-name"].orValue([])` -}}
{{- if .Values.admission.confineAgent -}}
# RBAC cannot limit `patch` to one node or one field. This does.
{{ include "holdover.policy" (dict "top" . "name" "holdover-confine-agent") }}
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
        {{ $node }} ==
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
            key in ["conditions"{{ if eq .Values.mode "manage" }}, "allocatable"{{ end }}] || variables.new.status[?key] == variables.old.status[?key])) &&
          variables.new.status.?conditions.orValue([]).filter(it, it.type != "HoldoverStuck") ==
          variables.old.status.?conditions.orValue([]).filter(it, it.type != "HoldoverStuck"))
    - message: holdover may change what is allocatable only by lowering an extended resource
      expression: >-
        [variables.newAllocatable, variables.oldAllocatable].all(side, side.all(key,
          variables.newAllocatable[key] == variables.oldAllocatable[key] || key.contains("/") &&
          quantity(variables.newAllocatable[key]).isLessThan(quantity(variables.oldAllocatable[key]))))
---
# The same for what an agent creates and deletes.
{{ include "holdover.policy" (dict "top" . "name" "holdover-confine-objects") }}
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [leases]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE, DELETE], resources: [devicetaintrules]}
      - {apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}
  variables:
    - {name: node, expression: '{{ $node }}'}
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
{{- end }}
