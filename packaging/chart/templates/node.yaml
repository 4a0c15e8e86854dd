{{- /* docs/reference/node-service.md gives the reason for each privilege. */ -}}
{{- if include "cloudtaser.hasNodeService" . }}
{{- $node := .Values.node }}
{{- $socket := $node.runtimeSocket | default (include "cloudtaser.runtimeSocket" .) }}
{{- $labels := include "cloudtaser.releaseLabels" . | fromYaml }}
{{- $metadata := dict "name" "cloudtaser-node" "namespace" .Release.Namespace "labels" $labels | toJson }}
{{- $clusterWide := dict "name" (printf "%s-node-audience" .Release.Namespace) "labels" $labels | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ $metadata }}
automountServiceAccountToken: false
---
{{- /* The operator writes the cluster's public key into it. */}}
apiVersion: v1
kind: ConfigMap
metadata: {{ $metadata }}
---
{{- /* A kubelet may get its pods' tokens only for the audiences that their specs name, and for these. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{ $clusterWide }}
rules:
  - {apiGroups: [""], resources: [cloudtaser-node], verbs: [request-serviceaccounts-token-audience]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{ $clusterWide }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .Release.Namespace }}-node-audience}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
{{- if include "cloudtaser.isOpenShift" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{ $metadata }}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{ $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cloudtaser-node}
subjects:
  - {kind: ServiceAccount, name: cloudtaser-node, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{ $metadata }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: cloudtaser-node}
  policyTypes: [Ingress]
  ingress:
    - ports: [{protocol: TCP, port: {{ include "cloudtaser.nodePort" . }}}]
      from:
        - podSelector:
            matchLabels: {{- include "cloudtaser.selector" . | nindent 14 }}
        {{- range .Values.networkPolicy.nodeCIDRs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    {{- with .Values.networkPolicy.metricsNamespaces }}
    - ports: [{protocol: TCP, port: 7845}]
      from:
        - namespaceSelector: {matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}]}
    {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cloudtaser-node
  namespace: {{ .Release.Namespace | quote }}
  labels: &labels
    app.kubernetes.io/name: cloudtaser-node
    {{- include "cloudtaser.releaseLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: cloudtaser-node}
  # The new one is ready before the old one stops, so no start waits for an upgrade.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels: *labels
      annotations: {sidecar.istio.io/inject: "false", linkerd.io/inject: disabled}
    spec:
      serviceAccountName: cloudtaser-node
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- include "cloudtaser.imagePullSecrets" . | nindent 6 }}
      nodeSelector: {kubernetes.io/os: linux}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  {{- include "cloudtaser.agentDemands" . | nindent 18 }}
      tolerations: [{operator: Exists}]
      {{- with $node.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: service
          image: {{ include "cloudtaser.image" (list $node.image .Chart) }}
          imagePullPolicy: {{ $node.image.pullPolicy }}
          args:
            - --broker=cloudtaser-operator.{{ .Release.Namespace }}.svc:{{ include "cloudtaser.brokerPort" . }}
            - --cluster-key-file=/identity/cluster-key
            - --token-file=/identity/token
            - --container=service
            - {{ printf "--runtime-socket=/host/runtime/%s" (base $socket) | quote }}
            - --folder=/host/cloudtaser
            - --wrapper=/cloudtaser-wrapper
            - --metrics-port=7845
          env:
            - {name: CLOUDTASER_LOG_LEVEL, value: {{ .Values.logLevel | default "info" | quote }}}
          ports:
            - {name: images, containerPort: {{ include "cloudtaser.nodePort" . }}, protocol: TCP}
            - {name: metrics, containerPort: 7845, protocol: TCP}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $node.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: identity, mountPath: /identity, readOnly: true}
            - {name: folder, mountPath: /host/cloudtaser}
            - {name: runtime, mountPath: /host/runtime, readOnly: true, mountPropagation: HostToContainer}
        {{- if include "cloudtaser.hasShield" . }}
        {{- /* It has no readiness probe: during an upgrade it waits until the old pod's has ended. */}}
        - name: volumes
          image: {{ include "cloudtaser.image" (list .Values.shield.image .Chart) }}
          imagePullPolicy: {{ .Values.shield.image.pullPolicy }}
          args:
            - serve
            - --broker=cloudtaser-operator.{{ .Release.Namespace }}.svc:{{ include "cloudtaser.brokerPort" . }}
            - --cluster-key-file=/identity/cluster-key
            - --token-file=/identity/token
            - --container=volumes
            - {{ printf "--kubelet-folder=%s" (include "cloudtaser.kubeletDir" .) | quote }}
          env:
            - {name: CLOUDTASER_LOG_LEVEL, value: {{ .Values.logLevel | default "info" | quote }}}
          resources: {{ toJson .Values.shield.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {runAsUser: 0, privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: identity, mountPath: /identity, readOnly: true}
            - {name: kubelet, mountPath: {{ include "cloudtaser.kubeletDir" . | quote }}, mountPropagation: Bidirectional}
            - {name: devices, mountPath: /dev}
        {{- end }}
      volumes:
        - name: identity
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: cloudtaser, expirationSeconds: 3600}
              # With the key named, the kubelet waits for it.
              - configMap: {name: cloudtaser-node, items: [{key: cluster-key, path: cluster-key}]}
        - {name: folder, hostPath: {path: /var/lib/cloudtaser-node, type: DirectoryOrCreate}}
        # Its folder, since a runtime that restarts makes a new socket.
        - {name: runtime, hostPath: {path: {{ dir $socket | quote }}, type: Directory}}
        {{- if include "cloudtaser.hasShield" . }}
        - {name: kubelet, hostPath: {path: {{ include "cloudtaser.kubeletDir" . | quote }}, type: Directory}}
        - {name: devices, hostPath: {path: /dev, type: Directory}}
        {{- end }}
{{- end }}
