{{- /* Egress stays open, since only the operator knows where Postgres and the clouds are. */}}
{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "fairlead.metadata" (list $ "default") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "fairlead.release" $ | nindent 6 }}
  policyTypes: [Ingress]
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - {ports: [{port: admin}], from: {{ toJson . }}}
  {{- end }}
{{- if .Values.services.enabled }}
{{- range $service, $callers := dict "gateway" list "lbm" (list "gateway") "ipam" (list "gateway" "lbm") "firewall" (list "gateway" "lbm") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "fairlead.metadata" (list $ $service) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "fairlead.labels" (list $ $service) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: grpc}]
      {{- /* No selector matches a gateway on the nodes' network. Client certificates still keep others out. */}}
      {{- if and $callers (not (include "fairlead.beforePodNetwork" (list $ "gateway"))) }}
      from:
        {{- range $callers }}
        - podSelector:
            matchLabels: {{- include "fairlead.labels" (list $ .) | nindent 14 }}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
{{- end }}
