{{- with .Values.ingressBalancer }}
{{- if .enabled }}
{{- if not (and .selector $.Values.kube.enabled $.Values.kube.network) }}
{{- fail "the ingress balancer needs ingressBalancer.selector and kube.network" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "fairlead.name" (list $ "ingress") }}
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- include "fairlead.labels" (list $ "ingress") | nindent 4 }}
  # Without the shim nothing would remove its finalizer, and DNS may point at its address.
  annotations: {{ merge (dict "helm.sh/resource-policy" "keep") .annotations | toJson }}
spec:
  type: LoadBalancer
  loadBalancerClass: fairlead.dev/lb
  externalTrafficPolicy: {{ .externalTrafficPolicy }}
  selector: {{ toJson .selector }}
  ports: {{ toJson .ports }}
{{- end }}
{{- end }}
