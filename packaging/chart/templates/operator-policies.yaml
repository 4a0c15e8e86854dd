{{- /* RBAC can only allow every patch of a workload, a pod or a namespace, or none. The API server holds the operator to less. */ -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Namespace }}-operator-restarts
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [apps], apiVersions: ["*"], resources: [daemonsets, deployments, statefulsets], operations: [UPDATE], scope: Namespaced}
      - {apiGroups: [""], apiVersions: ["*"], resources: [pods/eviction], operations: [CREATE], scope: Namespaced}
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:cloudtaser-operator'
  variables:
    - {name: new, expression: "dyn(object).spec.template.metadata.?annotations.orValue({})"}
    - {name: old, expression: "dyn(oldObject).spec.template.metadata.?annotations.orValue({})"}
    - {name: newOwn, expression: "dyn(object).metadata.?annotations.orValue({})"}
    - {name: oldOwn, expression: "dyn(oldObject).metadata.?annotations.orValue({})"}
  validations:
    - message: CloudTaser's operator only restarts pods in enrolled namespaces
      expression: namespaceObject.metadata.?labels[?'cloudtaser.io/inject'].orValue('') == 'true'
    - message: CloudTaser's operator may only change when an injected workload was restarted
      expression: >-
        request.operation == 'CREATE' ||
        ('secretstore.cloudtaser.io/inject' in variables.old || 'cloudtaser.io/stand-ins' in namespaceObject.metadata.labels) &&
        [dyn(object).spec, dyn(oldObject).spec].all(spec, spec.all(key,
          key == 'template' || dyn(object).spec[?key] == dyn(oldObject).spec[?key])) &&
        dyn(object).spec.template.spec == dyn(oldObject).spec.template.spec &&
        dyn(object).spec.template.metadata.?labels == dyn(oldObject).spec.template.metadata.?labels &&
        [variables.new, variables.old].all(all, all.all(key,
          key == 'kubectl.kubernetes.io/restartedAt' || variables.new[?key] == variables.old[?key])) &&
        {{- /* The API server itself counts a DaemonSet's templates in this annotation. */}}
        [variables.newOwn, variables.oldOwn].all(all, all.all(key,
          key == 'deprecated.daemonset.template.generation' || variables.newOwn[?key] == variables.oldOwn[?key])) &&
        ['labels', 'ownerReferences', 'finalizers'].all(key,
          dyn(object).metadata[?key] == dyn(oldObject).metadata[?key])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Namespace }}-operator-restarts
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Namespace }}-operator-restarts
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Namespace }}-operator-pods
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE], scope: Namespaced}
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:cloudtaser-operator'
  variables:
    - {name: new, expression: "dyn(object).metadata.?annotations.orValue({})"}
    - {name: old, expression: "dyn(oldObject).metadata.?annotations.orValue({})"}
    - {name: status, expression: "dyn(object).status"}
    - {name: oldStatus, expression: "dyn(oldObject).status"}
    - name: hasOurConditions
      expression: >-
        'cloudtaser.io/pull-stand-ins' in variables.old ||
        request.namespace == '{{ .Release.Namespace }}' && oldObject.spec.?serviceAccountName.orValue('') == 'cloudtaser-node'
    {{- /* Before it deletes a Job's pod that waits for a stand-in, so that the Job counts no failure. */}}
    - name: releasesFromJob
      expression: >-
        'cloudtaser.io/stand-ins' in namespaceObject.metadata.?labels.orValue({}) &&
        !variables.oldStatus.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.status == 'True') &&
        dyn(object).metadata.?finalizers.orValue([]) ==
          dyn(oldObject).metadata.?finalizers.orValue([]).filter(it, it != 'batch.kubernetes.io/job-tracking')
  validations:
    - message: CloudTaser's operator may only set its own conditions in a pod's status
      expression: >-
        [variables.status, variables.oldStatus].all(status, status.all(key,
          key == 'conditions' || variables.status[?key] == variables.oldStatus[?key])) &&
        variables.status.?conditions.orValue([]).filter(it, !it.type.matches('^((current[.]|pull[.])?secrets|node)[.]cloudtaser[.]io/')) ==
          variables.oldStatus.?conditions.orValue([]).filter(it, !it.type.matches('^((current[.]|pull[.])?secrets|node)[.]cloudtaser[.]io/'))
    - message: CloudTaser's operator may only change the cluster key of an injected pod
      expression: >-
        ('cloudtaser.io/cluster-key' in variables.old ||
          (variables.releasesFromJob || variables.hasOurConditions) && variables.new == variables.old) &&
        object.spec == oldObject.spec &&
        [variables.new, variables.old].all(all, all.all(key,
          key in ['cloudtaser.io/cluster-key', 'openshift.io/scc', 'security.openshift.io/validated-scc-subject-type'] ||
          variables.new[?key] == variables.old[?key])) &&
        ['labels', 'ownerReferences', 'finalizers'].all(key,
          dyn(object).metadata[?key] == dyn(oldObject).metadata[?key] || key == 'finalizers' && variables.releasesFromJob)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Namespace }}-operator-pods
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Namespace }}-operator-pods
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Namespace }}-operator-deletions
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE], scope: Namespaced}
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:cloudtaser-operator'
  validations:
    - message: CloudTaser's operator only deletes a controller's pod that is not ready, in a namespace with stand-ins
      expression: >-
        (namespaceObject.metadata.?labels[?'cloudtaser.io/inject'].orValue('') == 'true' ||
          'cloudtaser.io/pull-stand-ins' in namespaceObject.metadata.?annotations.orValue({})) &&
        'cloudtaser.io/stand-ins' in namespaceObject.metadata.labels && has(oldObject.metadata.ownerReferences) &&
        !dyn(oldObject).status.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.status == 'True')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Namespace }}-operator-deletions
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Namespace }}-operator-deletions
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Namespace }}-operator-namespaces
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [UPDATE], scope: Cluster}
  matchConditions:
    - name: by-the-operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:cloudtaser-operator'
  variables:
    - {name: new, expression: "dyn(object).metadata"}
    - {name: old, expression: "dyn(oldObject).metadata"}
  validations:
    - message: CloudTaser's operator may only change a namespace's label and annotation cloudtaser.io/stand-ins, and the same for pulls
      expression: >-
        ['labels', 'annotations'].all(part, [variables.new, variables.old].all(metadata,
          metadata[?part].orValue({}).all(key,
            key in ['cloudtaser.io/stand-ins', 'cloudtaser.io/pull-stand-ins'] ||
            variables.new[?part][?key] == variables.old[?part][?key]))) &&
        ['ownerReferences', 'finalizers'].all(key, variables.new[?key] == variables.old[?key])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Namespace }}-operator-namespaces
  labels: {{- include "cloudtaser.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Namespace }}-operator-namespaces
  validationActions: [Deny]
