{{/*
The webhooks, with every default written out, so that the operator can compare them with the live ones.
Their conditions keep the operator out of all that does not concern it: while it is down, other pods are still
admitted, and finalizers can still be removed.
*/}}

{{/*
Takes root, name, path, rules and a CEL condition. It may also take one more term for the namespace, `anywhere` for
namespaces that are not enrolled too, `writes` where the operator may write something while it answers, and `guarded`
where a policy in guard.yaml refuses what the webhook should have changed, so that other pods can pass in an outage.
*/}}
{{- define "cloudtaser.webhook" -}}
- name: {{ .name }}.cloudtaser.io
  admissionReviewVersions: [v1]
  clientConfig:
    service: {name: cloudtaser-operator, namespace: {{ .root.Release.Namespace | quote }}, path: {{ .path }}, port: 443}
  failurePolicy: {{ if .guarded }}Ignore{{ else }}Fail{{ end }}
  matchPolicy: Equivalent
  sideEffects: {{ if .writes }}NoneOnDryRun{{ else }}None{{ end }}
  timeoutSeconds: {{ .root.Values.operator.webhook.timeoutSeconds }}
  objectSelector: {}
  namespaceSelector:
    matchExpressions:
      {{- if not .anywhere }}
      - {key: cloudtaser.io/inject, operator: In, values: ["true"]}
      {{- end }}
      - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ .root.Release.Namespace | quote }}, kube-system]}
      {{- with .term }}
      - {{ . }}
      {{- end }}
  matchConditions:
    - {name: not-gke, expression: "!request.namespace.startsWith('gke-')"}
    {{- with .condition }}
    - {name: concerns-cloudtaser, expression: {{ regexReplaceAll "\\s+" . " " | trim | quote }}}
    {{- end }}
  rules:
    {{- range .rules }}
    - {apiGroups: [{{ index . 0 | quote }}], apiVersions: ["*"], resources: [{{ index . 1 }}], operations: [{{ index . 2 }}], scope: Namespaced}
    {{- end }}
{{- end }}

{{/* CEL: the annotations of the given object. */}}
{{- define "cloudtaser.annotationsOf" -}}
{{ . }}.?metadata.?annotations.orValue({})
{{- end }}

{{/* CEL: the given object has an annotation that is ours, or could be a misspelling of one. */}}
{{- define "cloudtaser.annotated" -}}
({{ include "cloudtaser.annotationsOf" . }}.exists(key, key.matches('(?i)^[^/]*(clo?u?dt|ta[sz]e?r|secretstore)[^/]*([.]io|/)')) ||
'secretstore.cloudtaser.io/inject' in {{ . }}.?metadata.?labels.orValue({}))
{{- end }}

{{/* CEL: a variable or a volume refers to a Secret. Takes a pod's spec, and a test to put behind the Secret's name. */}}
{{- define "cloudtaser.refersToSecret" -}}
{{- printf `(%[1]s.?volumes.orValue([]).exists(v, v.?secret.?secretName.orValue('') %[2]s ||
    v.?projected.?sources.orValue([]).exists(s, s.?secret.?name.orValue('') %[2]s)) ||
  (%[1]s.?containers.orValue([]) + %[1]s.?initContainers.orValue([])).exists(c, %[3]s))`
  (first .) (last .) (include "cloudtaser.variableRefersToSecret" (last .)) }}
{{- end }}

{{/* CEL: the same for the container c. */}}
{{- define "cloudtaser.variableRefersToSecret" -}}
{{- printf `c.?env.orValue([]).exists(e, e.?valueFrom.?secretKeyRef.?name.orValue('') %[1]s) ||
  c.?envFrom.orValue([]).exists(e, e.?secretRef.?name.orValue('') %[1]s)` . }}
{{- end }}

{{- define "cloudtaser.mutating" -}}
{{- $annotated := include "cloudtaser.annotated" "object" }}
{{- if include "cloudtaser.hasShield" . }}
{{- /* A claim that is a block device already needs no operator to be bound, grown or deleted. */}}
{{ include "cloudtaser.webhook" (dict "root" . "name" "shielded-claims" "path" "/shield"
    "rules" (list (list "" "persistentvolumeclaims" "CREATE, UPDATE"))
    "condition" (printf "oldObject == null ? 'cloudtaser.io/shield' in %s : 'cloudtaser.io/shield' in %s && object.spec.?volumeMode != oldObject.spec.?volumeMode"
      (include "cloudtaser.annotationsOf" "object") (include "cloudtaser.annotationsOf" "oldObject"))) }}
  reinvocationPolicy: Never
{{- /* A pod does not say whether its claims are shielded. */}}
{{ include "cloudtaser.webhook" (dict "root" . "name" "pods-with-claims" "path" "/shield"
    "rules" (list (list "" "pods" "CREATE"))
    "condition" "object.spec.?volumes.orValue([]).exists(volume, has(volume.persistentVolumeClaim) || has(volume.ephemeral))") }}
  reinvocationPolicy: IfNeeded
{{- end }}
{{- /* It comes before injection, which then finds the variables that it gives the app. */}}
{{ include "cloudtaser.webhook" (dict "root" . "name" "s3-proxy" "path" "/s3-proxy"
    "rules" (list (list "" "pods" "CREATE"))
    "condition" (printf "%s.exists(key, key.startsWith('s3.cloudtaser.io/'))" (include "cloudtaser.annotationsOf" "object"))) }}
  reinvocationPolicy: IfNeeded
{{ include "cloudtaser.webhook" (dict "root" . "name" "inject" "path" "/mutate" "writes" true
    "rules" (list (list "" "pods" "CREATE"))
    "term" `{key: cloudtaser.io/stand-ins, operator: NotIn, values: ["true"]}`
    "condition" $annotated) }}
  reinvocationPolicy: IfNeeded
{{- /* The operator labels each namespace that has a stand-in. Only there does a pod's Secret concern it. */}}
{{ include "cloudtaser.webhook" (dict "root" . "name" "inject-with-stand-ins" "path" "/mutate" "writes" true
    "rules" (list (list "" "pods" "CREATE"))
    "term" `{key: cloudtaser.io/stand-ins, operator: In, values: ["true"]}`
    "condition" (printf "%s || %s" $annotated (include "cloudtaser.refersToSecret" (list "object.spec" "!= ''")))) }}
  reinvocationPolicy: IfNeeded
{{- /* All of such a namespace's stand-ins are for pulls, and a pod seldom mounts one of those. */}}
{{ include "cloudtaser.webhook" (dict "root" . "name" "inject-with-pull-stand-ins" "path" "/mutate" "writes" true "guarded" true
    "rules" (list (list "" "pods" "CREATE"))
    "term" "{key: cloudtaser.io/stand-ins, operator: In, values: [pull]}"
    "condition" (include "cloudtaser.refersToSecret" (list "object.spec" "!= ''"))) }}
  reinvocationPolicy: IfNeeded
{{- /* It comes last, since injection adds the pull secrets of our own images. */}}
{{ include "cloudtaser.webhook" (dict "root" . "name" "pulls" "path" "/pulls" "anywhere" true "guarded" true
    "rules" (list (list "" "pods" "CREATE"))
    "term" "{key: cloudtaser.io/stand-ins, operator: Exists}"
    "condition" "size(object.spec.?imagePullSecrets.orValue([])) > 0") }}
  reinvocationPolicy: IfNeeded
{{- end }}

{{- define "cloudtaser.validating" -}}
{{- $new := include "cloudtaser.annotationsOf" "object" }}
{{- $old := include "cloudtaser.annotationsOf" "oldObject" }}
{{- $template := "(has(%[1]s.spec.jobTemplate) ? %[1]s.spec.jobTemplate.spec : %[1]s.spec).?template" }}
{{- $injected := "%s.?metadata.?labels.orValue({})[?'cloudtaser.io/injected']" }}
{{ include "cloudtaser.webhook" (dict "root" . "name" "new-pods" "path" "/validate"
    "rules" (list (list "" "pods" "CREATE"))
    "condition" (include "cloudtaser.annotated" "object")) }}
{{- /* The status subresource can change labels and annotations too. */}}
{{ include "cloudtaser.webhook" (dict "root" . "name" "edited-pods" "path" "/validate"
    "rules" (list (list "" "pods, pods/status" "UPDATE"))
    "condition" (printf `
      %[1]s.exists(key, key.contains('cloudtaser.io/') && %[1]s[?key] != %[2]s[?key]) ||
      %[2]s.exists(key, key.contains('cloudtaser.io/') && !(key in %[1]s)) ||
      %[4]s.hasValue() && (%[3]s != %[4]s ||
      ['backup.velero.io/backup-volumes', 'backup.velero.io/backup-volumes-excludes'].exists(key, %[1]s[?key] != %[2]s[?key]) ||
        object.spec.containers.map(c, c.image) != oldObject.spec.containers.map(c, c.image) ||
        object.spec.?initContainers.orValue([]).map(c, c.image) != oldObject.spec.?initContainers.orValue([]).map(c, c.image))`
      $new $old (printf $injected "object") (printf $injected "oldObject"))) }}
{{- $workloads := list
    (list "apps" "daemonsets, deployments, replicasets, statefulsets" "CREATE, UPDATE")
    (list "batch" "cronjobs, jobs" "CREATE, UPDATE")
    (list "" "replicationcontrollers" "CREATE, UPDATE") }}
{{- $isAnnotatedWorkload := printf "(%s || %s || %s)"
    (include "cloudtaser.annotated" "object") (include "cloudtaser.annotated" "object.spec.?jobTemplate")
    (include "cloudtaser.annotated" (printf $template "object")) }}
{{- $changesPods := printf `
    (oldObject == null || %s != %s ||
    object.spec.?paused != oldObject.spec.?paused || object.spec.?updateStrategy != oldObject.spec.?updateStrategy ||
    %s[?'secretstore.cloudtaser.io/inject'] != %s[?'secretstore.cloudtaser.io/inject'])`
    (printf $template "object") (printf $template "oldObject") $new $old }}
{{ include "cloudtaser.webhook" (dict "root" . "name" "workloads" "path" "/validate" "rules" $workloads
    "condition" (printf "%s && %s" $isAnnotatedWorkload $changesPods)) }}
{{- /* These two take what the others leave out. A pod that admission has served has our annotations by then. */}}
{{- $hasStandIns := `{key: cloudtaser.io/stand-ins, operator: In, values: ["true"]}` }}
{{ include "cloudtaser.webhook" (dict "root" . "name" "new-pods-with-secrets" "path" "/validate" "term" $hasStandIns
    "rules" (list (list "" "pods" "CREATE"))
    "condition" (printf "!%s && %s" (include "cloudtaser.annotated" "object")
      (include "cloudtaser.refersToSecret" (list "object.spec" "!= ''")))) }}
{{ include "cloudtaser.webhook" (dict "root" . "name" "workloads-with-secrets" "path" "/validate" "term" $hasStandIns
    "rules" $workloads
    "condition" (printf "!%s && %s && %s" $isAnnotatedWorkload $changesPods
      (include "cloudtaser.refersToSecret" (list (printf "%s.?spec" (printf $template "object")) "!= ''")))) }}
{{ include "cloudtaser.webhook" (dict "root" . "name" "stand-ins" "path" "/validate" "anywhere" true "writes" true
    "rules" (list (list "api.cloudtaser.io" "cloudtasersecrets" "CREATE, UPDATE"))
    "condition" "oldObject == null || object.spec != oldObject.spec") }}
{{ include "cloudtaser.webhook" (dict "root" . "name" "configs" "path" "/validate"
    "rules" (list (list "api.cloudtaser.io" "cloudtaserconfigs" "CREATE, UPDATE"))
    "condition" "oldObject == null || object.spec != oldObject.spec") }}
{{ include "cloudtaser.webhook" (dict "root" . "name" "access" "path" "/validate"
    "rules" (list (list "" "pods/attach, pods/exec, pods/portforward" "CONNECT") (list "" "pods/ephemeralcontainers" "UPDATE"))
    "term" `{key: cloudtaser.io/allow-exec, operator: NotIn, values: ["true"]}`) }}
{{- /* An eviction does not say what kind of pod it is for. While the operator is down, none would come back. */}}
{{ include "cloudtaser.webhook" (dict "root" . "name" "evictions" "path" "/validate"
  "rules" (list (list "" "pods/eviction" "CREATE"))) }}
{{- if include "cloudtaser.hasShield" . }}
{{ include "cloudtaser.webhook" (dict "root" . "name" "shielded-stateful-sets" "path" "/shield"
    "rules" (list (list "apps" "statefulsets" "CREATE"))
    "condition" (printf "object.spec.?volumeClaimTemplates.orValue([]).exists(claim, 'cloudtaser.io/shield' in %s)"
      (include "cloudtaser.annotationsOf" "claim"))) }}
{{- end }}
{{- if .Values.ebpf.enabled }}
{{- /* A binding does not say what kind of pod it is for, so all of an enrolled namespace's come here. */}}
{{ include "cloudtaser.webhook" (dict "root" . "name" "bindings" "path" "/validate"
    "rules" (list (list "" "bindings, pods/binding" "CREATE"))) }}
{{- end }}
{{- end }}
