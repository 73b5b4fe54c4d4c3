{{- if .Values.services.enabled }}
{{- $services := .Values.services }}
{{- $clouds := dict "FAIRLEAD_HOST" $services.hostCloud "FAIRLEAD_CLOUDS" (and $services.cloudsSecret "/etc/fairlead/clouds/clouds.yaml") }}
{{- $peers := dict "FAIRLEAD_IPAM" (include "fairlead.address" (list $ "ipam")) "FAIRLEAD_FIREWALL" (include "fairlead.address" (list $ "firewall")) }}
{{- $agents := dict "FAIRLEAD_AGENT_GATEWAY" .Values.agents.gateway "FAIRLEAD_AGENT_NETWORK" .Values.agents.network "FAIRLEAD_DEFAULT_IMAGE" .Values.agents.image "FAIRLEAD_DEFAULT_FLAVOR" .Values.agents.flavor }}
{{- $variables := dict "ipam" dict "firewall" $clouds "lbm" (merge dict $clouds $peers $agents) "gateway" (merge (dict "FAIRLEAD_LBM" (include "fairlead.address" (list $ "lbm"))) $peers) }}
{{- $ownSecrets := dict "gateway" "operator.token" "lbm" "enrolment.key" }}
{{- range $service, $own := $variables }}
{{- $it := list $ $service }}
{{- $usesClouds := get $own "FAIRLEAD_CLOUDS" }}
{{- $port := include "fairlead.port" $service }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "fairlead.metadata" $it | nindent 2 }}
  {{- if eq $service "gateway" }}
  annotations: {{ toJson $.Values.gateway.annotations }}
  {{- end }}
spec:
  selector: {{- include "fairlead.labels" $it | nindent 4 }}
  {{- if eq $service "gateway" }}
  type: {{ $.Values.gateway.type }}
  ports:
    - name: grpc
      port: {{ $.Values.gateway.port }}
      targetPort: grpc
      {{- with $.Values.gateway.nodePort }}
      nodePort: {{ . }}
      {{- end }}
  {{- else }}
  ports:
    - {name: grpc, port: {{ $port }}, targetPort: grpc}
  {{- end }}
---
{{ include "fairlead.deployment" (list $ $services.replicas $service) }}
      automountServiceAccountToken: false
      containers:
        - {{- include "fairlead.server" $it | nindent 10 }}
            - name: FAIRLEAD_DATABASE
              valueFrom:
                secretKeyRef: {name: {{ quote $services.databaseSecret }}, key: url}
            {{- include "fairlead.variables" $own | indent 12 }}
          args: [serve, {{ $service }}, "--listen=[::]:{{ $port }}", --secrets=/etc/fairlead/secrets]
          resources: {{ toJson $services.resources }}
          lifecycle:
            # It serves on until every node has stopped sending it new connections.
            preStop: {sleep: {seconds: 5}}
          volumeMounts:
            - {name: secrets, mountPath: /etc/fairlead/secrets, readOnly: true}
            {{- if $usesClouds }}
            - {name: clouds, mountPath: /etc/fairlead/clouds, readOnly: true}
            {{- end }}
      volumes:
        - name: secrets
          secret:
            secretName: {{ quote $services.secret }}
            defaultMode: 0440
            items:
              {{- range compact (list "ca.crt" "tls.crt" "tls.key" "installation" (get $ownSecrets $service)) }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- if $usesClouds }}
        - name: clouds
          secret: {secretName: {{ quote $services.cloudsSecret }}, defaultMode: 0440}
        {{- end }}
{{- end }}
{{- end }}
