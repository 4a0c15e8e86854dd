{{- /* A value that this version cannot honour stops the install, so that nobody relies on it. */ -}}
{{- $operator := .Values.operator }}
{{- if and $operator.broker.beacon.enabled (not $operator.enableReverseConnect) }}
{{- fail "operator.broker.beacon.enabled needs operator.enableReverseConnect. Set both to true." }}
{{- end }}
{{- $store := $operator.secretstore }}
{{- $address := include "cloudtaser.storeAddress" . }}
{{- if and $store.address $operator.vaultAddress (ne $store.address $operator.vaultAddress) }}
{{- fail "operator.vaultAddress is another name for operator.secretstore.address, and the two differ. Remove one." }}
{{- end }}
{{- if or $address $store.caCert $store.allowedAddresses .Values.networkPolicy.vaultCIDR (ne $operator.vault.authPath "auth/kubernetes") (eq $operator.secretBackend "vault") (not $operator.broker.beacon.enabled) }}
{{- $missing := list }}
{{- if ne $operator.secretBackend "vault" }}{{ $missing = append $missing "operator.secretBackend=vault" }}{{ end }}
{{- if $operator.enableReverseConnect }}{{ $missing = append $missing "operator.enableReverseConnect=false" }}{{ end }}
{{- if $operator.broker.beacon.enabled }}{{ $missing = append $missing "operator.broker.beacon.enabled=false" }}{{ end }}
{{- if not $address }}{{ $missing = append $missing "operator.secretstore.address=https://STORE" }}{{ end }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.vaultCIDR) }}{{ $missing = append $missing "networkPolicy.vaultCIDR=CIDR" }}{{ end }}
{{- with $missing }}
{{- fail (printf "Some values ask for direct mode, which also needs: %s. Set those, or run `cloudtaser-cli target install --mode direct`." (join ", " .)) }}
{{- end }}
{{- end }}
{{- if include "cloudtaser.hasShield" . }}
{{- if not (include "cloudtaser.hasNodeService" .) }}
{{- fail "shield.enabled needs the node service. Set node.enabled=true." }}
{{- end }}
{{- if eq $operator.secretBackend "vault" }}
{{- fail "Volume Shield needs a Port, and direct mode has none. Set shield.enabled=false." }}
{{- end }}
{{- end }}
{{- /* An upgrade that forgets the value would take the plugin from under mounted volumes. */}}
{{- if and (not (include "cloudtaser.hasShield" .)) .Release.IsUpgrade }}
{{- if lookup "storage.k8s.io/v1" "CSIDriver" "" "shield.cloudtaser.io" }}
{{- range (lookup "v1" "PersistentVolumeClaim" "" "").items }}
{{- if hasKey (.metadata.annotations | default dict) "cloudtaser.io/shield" }}
{{- fail (printf "The shielded claim %s/%s would no longer open. Set shield.enabled=true, or delete all such claims first." .metadata.namespace .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- $mtls := .Values.mtls }}
{{- if eq (toString $mtls.enabled) "false" }}
{{- fail "mtls secures the node agent's channel and can never be turned off. Remove mtls.enabled, or set ebpf.enabled=false." }}
{{- end }}
{{- if ne (empty $mtls.secretRefs.controller.secretName) (empty $mtls.secretRefs.agent.secretName) }}
{{- fail "Set both mtls.secretRefs.controller.secretName and mtls.secretRefs.agent.secretName, or neither." }}
{{- end }}
{{- if and $mtls.certManager.enabled $mtls.secretRefs.agent.secretName }}
{{- fail "The certificates can have only one source. Set mtls.certManager.enabled or mtls.secretRefs, and not both." }}
{{- end }}
{{- if and $mtls.certManager.issuerRef (not $mtls.certManager.enabled) }}
{{- fail "mtls.certManager.issuerRef does nothing alone. Set mtls.certManager.enabled=true, or remove it." }}
{{- end }}
