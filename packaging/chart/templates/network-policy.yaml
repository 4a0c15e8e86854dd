{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "cloudtaser.metadata" $ }}
spec:
  podSelector:
    matchLabels: {{- include "cloudtaser.selector" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    # The API server, to the webhook. No selector can name it.
    - ports: [{protocol: TCP, port: {{ include "cloudtaser.webhookPort" $ }}}]
      {{- with .apiServerCIDRs }}
      from:
        {{- range . }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
    # Wrappers and node services, to the broker.
    - ports: [{protocol: TCP, port: {{ include "cloudtaser.brokerPort" $ }}}]
      from:
        - namespaceSelector: {matchLabels: {cloudtaser.io/inject: "true"}}
        - podSelector: {matchLabels: {app.kubernetes.io/name: cloudtaser-node}}
        {{- range .nodeCIDRs }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
    {{- with .metricsNamespaces }}
    - ports: [{protocol: TCP, port: {{ $.Values.operator.metrics.port }}}]
      from:
        - namespaceSelector: {matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}]}
    {{- end }}
  egress:
    # Each cloud has its resolver elsewhere, and OpenShift's listens on 5353.
    - ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}, {protocol: UDP, port: 5353}, {protocol: TCP, port: 5353}]
      {{- with .dnsCIDRs }}
      to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
          podSelector: {matchLabels: {k8s-app: kube-dns}}
        {{- range . }}
        - ipBlock: {cidr: {{ quote . }}}
        {{- end }}
      {{- end }}
    {{- $relayPorts := ternary list .relayPorts (not (empty .vaultCIDR)) }}
    {{- with .vaultCIDR }}
    # The store, whose health the operator reports.
    - ports: [{protocol: TCP, port: {{ (urlParse (include "cloudtaser.storeAddress" $)).host | regexFind ":[0-9]+$" | trimPrefix ":" | default 443 }}}]
      to: [{ipBlock: {cidr: {{ quote . }}}}]
    {{- end }}
    {{- if include "cloudtaser.hasNodeService" $ }}
    - ports: [{protocol: TCP, port: {{ include "cloudtaser.nodePort" $ }}}]
      to: [{podSelector: {matchLabels: {app.kubernetes.io/name: cloudtaser-node}}}]
    {{- end }}
    # The API server, registries, relays and agents. Their addresses are not known here.
    - ports:
        {{- range concat .apiServerPorts .registryPorts $relayPorts (.agentPorts | default list) (ternary (list (include "cloudtaser.agentPort" $)) list $.Values.ebpf.enabled) | toStrings | uniq }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
        {{- range $relayPorts }}
        - {protocol: UDP, port: {{ . }}}
        {{- end }}
{{- end }}
{{- end }}
