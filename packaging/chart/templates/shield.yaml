{{- $labels := include "cloudtaser.labels" . | fromYaml }}
{{- if include "cloudtaser.hasShield" . }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: shield.cloudtaser.io
  labels: {{ merge (dict "security.openshift.io/csi-ephemeral-volume-profile" "restricted") $labels | toJson }}
{{- /* With requiresRepublish, the kubelet would apply fsGroup to every file again each minute. */}}
spec:
  attachRequired: false
  podInfoOnMount: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Ephemeral]
  tokenRequests: [{audience: cloudtaser-node}]
---
{{- end }}
{{- /* No claim that asks to be shielded is made as a plain one. As those in guard.yaml, this outlasts `helm uninstall`. */}}
{{- $kept := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false" }}
{{- $metadata := dict "name" "cloudtaser-shield" "labels" $labels "annotations" $kept | toJson }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ $metadata }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumeclaims, persistentvolumeclaims/status], operations: [CREATE, UPDATE], scope: Namespaced}
  variables:
    - {name: new, expression: "object.metadata.?annotations.orValue({})"}
    - {name: old, expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"}
    - {name: added, expression: "variables.new.filter(key, !(key in variables.old) && key.matches('(?i)(clo?u?dt|ta[sz]e?r).*sh(ie|ei|i|e)ld'))"}
  validations:
    - reason: Forbidden
      expression: >-
        variables.added.all(key, key in ['cloudtaser.io/shield', 'cloudtaser.io/shield-filesystem'] && 'cloudtaser.io/shield' in variables.new)
      message: "this claim would not be encrypted. Write its annotation as cloudtaser.io/shield: transit/keys/NAME"
    - reason: Forbidden
      expression: oldObject == null || !('cloudtaser.io/shield' in variables.added)
      message: "a claim that exists cannot be shielded, since it may hold data. Copy it into a new one with: cloudtaser-cli target shield-copy"
    - reason: Forbidden
      expression: >-
        !('cloudtaser.io/shield' in variables.old) || variables.new[?'cloudtaser.io/shield'] == variables.old[?'cloudtaser.io/shield']
      message: "the annotation cloudtaser.io/shield cannot be changed or removed. For another key, copy the claim with: cloudtaser-cli target shield-copy"
    - reason: Forbidden
      expression: >-
        oldObject != null || !('cloudtaser.io/shield' in variables.new) ||
        object.spec.?volumeMode.orValue('') == 'Block' && 'cloudtaser.io/shielded' in object.metadata.?labels.orValue({}) &&
        namespaceObject.metadata.?labels[?'cloudtaser.io/inject'].orValue('') == 'true'
      message: >-
        this claim would not be encrypted. Its namespace needs the label cloudtaser.io/inject=true, and CloudTaser must be
        installed with the chart's shield.enabled=true
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ $metadata }}
spec:
  policyName: cloudtaser-shield
  validationActions: [Deny]
