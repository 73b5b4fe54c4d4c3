{{- if .Values.kube.enabled }}
{{- $it := list $ "kube" }}
{{- $name := include "fairlead.name" $it }}
{{ include "fairlead.account" $it }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "fairlead.metadata" $it | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Namespace }}:{{ $name }}
  labels: {{- include "fairlead.labels" $it | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [services, nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs, ingresses], verbs: [list, watch]}
  - {apiGroups: [networking.x-k8s.io], resources: [clustercidrs], verbs: [get, list, watch, patch]}
  - {apiGroups: [fairlead.dev], resources: ["*"], verbs: [get, list, watch, patch]}
  {{- if .Values.kube.network }}
  - {apiGroups: [""], resources: [services, services/status], verbs: [patch]}
  {{- end }}
  {{- if .Values.kube.allocateNodeCidrs }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .Release.Namespace }}:{{ $name }}
  labels: {{- include "fairlead.labels" $it | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ .Release.Namespace }}:{{ $name }}"}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- end }}
