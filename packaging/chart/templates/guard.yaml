{{- /*
No pod that asks for secrets starts without them. The API server sees to this itself, in every namespace, so it needs no
operator. It outlasts `helm uninstall`, and only `cloudtaser-cli target uninstall --purge` removes it.
*/ -}}
{{- $kept := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false" }}
{{- $labels := include "cloudtaser.labels" . | fromYaml }}
{{- $metadata := dict "name" "cloudtaser-guard" "labels" $labels "annotations" $kept | toJson }}
{{- $inject := "secretstore.cloudtaser.io/inject" }}
{{- $isLeftOut := printf "request.namespace in ['%s', 'kube-system'] || request.namespace.startsWith('gke-')" .Release.Namespace }}
{{- $isEnrolled := "namespaceObject.metadata.?labels[?'cloudtaser.io/inject'].orValue('') == 'true'" }}
{{- $enrol := "'the namespace ' + request.namespace + ' is not enrolled. Run: kubectl label namespace ' + request.namespace + ' cloudtaser.io/inject=true --overwrite'" }}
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
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
  matchConditions:
    - name: asks-for-secrets
      expression: >-
        object.metadata.?annotations.orValue({}).exists(key,
          key.matches('(?i)^[^/]*cloudtaser[^/]*/(inject|config|secret-?path|env-?map|files|backend)')) ||
        '{{ $inject }}' in object.metadata.?labels.orValue({})
  variables:
    - {name: inject, expression: "object.metadata.?annotations[?'{{ $inject }}'].orValue('').trim().lowerAscii()"}
    - {name: wantsS3, expression: "object.metadata.?annotations[?'s3.cloudtaser.io/backend'].hasValue()"}
  validations:
    - reason: Forbidden
      expression: >-
        variables.inject == 'false' && !variables.wantsS3 ||
        object.spec.?volumes.orValue([]).exists(volume, volume.name == 'cloudtaser-identity')
      messageExpression: >-
        'this pod would start without its secrets: ' + (
        {{ $isLeftOut }} ? 'pods in ' + request.namespace + ' are never injected. Move it to another namespace' :
        !({{ $isEnrolled }}) ? {{ $enrol }} :
        variables.inject != 'true' && !variables.wantsS3 ? 'it lacks the annotation {{ $inject }}: "true". Add that, or set it to "false"' :
        'CloudTaser has not injected it. If that is not installed, run: cloudtaser-cli target install')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ $metadata }}
spec:
  policyName: cloudtaser-guard
  validationActions: [Deny]
---
{{- /* The same for a pod that would get the Secret behind a stand-in. The operator lists their names on the namespace. */}}
{{- $metadata = dict "name" "cloudtaser-stand-ins" "labels" $labels "annotations" $kept | toJson }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ $metadata }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector:
      matchExpressions:
        - {key: cloudtaser.io/stand-ins, operator: Exists}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: Namespaced}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], operations: [UPDATE], scope: Namespaced}
  matchConditions:
    - {name: is-not-left-out, expression: {{ printf "!(%s)" $isLeftOut | quote }}}
  variables:
    - {name: names, expression: "namespaceObject.metadata.?annotations[?'cloudtaser.io/stand-ins'].orValue('-').split(',')"}
    - {name: pullNames, expression: "namespaceObject.metadata.?annotations[?'cloudtaser.io/pull-stand-ins'].orValue('-').split(',')"}
  validations:
    - reason: Forbidden
      expression: {{ printf "request.operation != 'CREATE' || !%s" (include "cloudtaser.refersToSecret" (list "dyn(object).spec" "in variables.names")) | quote }}
      message: >-
        this pod refers to a Secret that has a stand-in, and CloudTaser has not served it. Its namespace needs the label
        cloudtaser.io/inject=true. If the stand-in was made or deleted just now, try again. If CloudTaser is not installed,
        run: cloudtaser-cli target install
    - reason: Forbidden
      expression: >-
        request.operation != 'CREATE' ||
        !dyn(object).spec.?imagePullSecrets.orValue([]).exists(secret, secret.?name.orValue('') in variables.pullNames)
      message: >-
        one of this pod's pull secrets has a stand-in, and CloudTaser has not served it. If the stand-in was made or deleted
        just now, try again. Otherwise see: cloudtaser-cli target validate
    - reason: Forbidden
      expression: {{ printf "!dyn(object).spec.?ephemeralContainers.orValue([]).exists(c, %s)" (include "cloudtaser.variableRefersToSecret" "in variables.names") | quote }}
      message: an ephemeral container cannot be served a stand-in, and does not get its Secret. Take that reference out
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ $metadata }}
spec:
  policyName: cloudtaser-stand-ins
  validationActions: [Deny]
---
{{- /* Only a warning, since a workload can be applied a moment before its namespace's label. */}}
{{- $metadata = dict "name" "cloudtaser-enrolment" "labels" $labels | toJson }}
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
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets, deployments, statefulsets], operations: [CREATE, UPDATE], scope: Namespaced}
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs, jobs], operations: [CREATE, UPDATE], scope: Namespaced}
  matchConditions:
    - name: opts-in
      expression: >-
        (has(dyn(object).spec.jobTemplate) ? dyn(object).spec.jobTemplate.spec : dyn(object).spec)
          .template.?metadata.?annotations[?'{{ $inject }}'].orValue('') == 'true'
  validations:
    - expression: {{ quote $isEnrolled }}
      messageExpression: {{ printf "'its pods are refused, since ' + %s" $enrol | quote }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ $metadata }}
spec:
  policyName: cloudtaser-enrolment
  validationActions: [Warn]
---
{{- /* In an enrolled namespace the webhook refuses this. */}}
{{- $metadata = dict "name" "cloudtaser-placement" "labels" $labels | toJson }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ $metadata }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {matchExpressions: [{key: cloudtaser.io/inject, operator: NotIn, values: ["true"]}]}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets, deployments, statefulsets], operations: [CREATE, UPDATE], scope: Namespaced}
      - {apiGroups: [batch], apiVersions: [v1], resources: [cronjobs, jobs], operations: [CREATE, UPDATE], scope: Namespaced}
  matchConditions:
    - name: newly-opts-in
      expression: >-
        !has(object.metadata.ownerReferences) && object.metadata.?annotations[?'{{ $inject }}'].orValue('') == 'true' &&
        (oldObject == null || oldObject.metadata.?annotations[?'{{ $inject }}'].orValue('') != 'true')
  validations:
    - reason: Forbidden
      expression: >-
        (has(dyn(object).spec.jobTemplate) ? dyn(object).spec.jobTemplate.spec : dyn(object).spec)
          .template.?metadata.?annotations[?'{{ $inject }}'].hasValue()
      message: {{ $inject }} is on the workload, where it does nothing. Move it into the pod template
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ $metadata }}
spec:
  policyName: cloudtaser-placement
  validationActions: [Deny]
