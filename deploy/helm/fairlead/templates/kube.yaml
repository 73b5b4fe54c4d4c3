{{- if .Values.kube.enabled }}
{{- $kube := .Values.kube }}
{{- $it := list $ "kube" }}
{{- if not (or .Values.services.enabled (and $kube.address $kube.credentialsSecret $kube.clusterId)) }}
{{- fail "the shim alone needs kube.address, kube.credentialsSecret and kube.clusterId" }}
{{- end }}
{{- if and $kube.defaultClass (not $kube.network) }}
{{- fail "kube.defaultClass needs kube.network" }}
{{- end }}
{{- if ne (empty $kube.ingressClasses) (empty $kube.ingressSourceRanges) }}
{{- fail "kube.ingressClasses and kube.ingressSourceRanges need each other" }}
{{- end }}
{{- if and $kube.address (not $kube.credentialsSecret) }}
{{- fail "kube.address needs kube.credentialsSecret" }}
{{- end }}
{{ include "fairlead.deployment" (list $ $kube.replicas "kube") }}
      serviceAccountName: {{ include "fairlead.name" $it }}
      containers:
        - {{- include "fairlead.server" $it | nindent 10 }}
            - {name: FAIRLEAD_ADDRESS, value: {{ $kube.address | default (include "fairlead.address" (list $ "gateway")) | quote }}}
            {{- if not $kube.address }}
            - {name: FAIRLEAD_SERVER_NAME, value: fairlead.internal}
            {{- end }}
            - {name: FAIRLEAD_CA, value: /etc/fairlead/ca.crt}
            - name: FAIRLEAD_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ $kube.credentialsSecret | default (include "fairlead.name" $it) | quote }}, key: token}
            {{- include "fairlead.apiServer" $ | indent 12 }}
          args:
            - serve
            - kube
            - --cluster-id={{ $kube.clusterId | default "local" }}
            {{- with $kube.network }}
            - {{ print "--network=" . | quote }}
            {{- end }}
            {{- if $kube.defaultClass }}
            - --default-class
            {{- end }}
            {{- if $kube.allocateNodeCidrs }}
            - --allocate-node-cidrs
            {{- end }}
            {{- range $kube.ingressClasses }}
            - {{ print "--ingress-class=" . | quote }}
            {{- end }}
            {{- range $kube.ingressSourceRanges }}
            - {{ print "--ingress-source-range=" . | quote }}
            {{- end }}
            {{- range $kube.extraArgs }}
            - {{ quote . }}
            {{- end }}
          resources: {{ toJson $kube.resources }}
          volumeMounts:
            - {name: ca, mountPath: /etc/fairlead, readOnly: true}
      volumes:
        - name: ca
          secret:
            secretName: {{ $kube.credentialsSecret | default .Values.services.secret | quote }}
            items: [{key: ca.crt, path: ca.crt}]
{{- end }}
