{{/* What every pod's spec has. */}}
{{- define "fairlead.pod" -}}
{{- $values := (first .).Values }}
{{- $tolerations := $values.tolerations -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- if include "fairlead.beforePodNetwork" . }}
hostNetwork: true
dnsPolicy: Default
priorityClassName: system-cluster-critical
{{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/network-unavailable" "node.cloudprovider.kubernetes.io/uninitialized" "node.cilium.io/agent-not-ready" "node-role.kubernetes.io/control-plane" }}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- end }}
tolerations: {{ toJson $tolerations }}
nodeSelector: {{ toJson $values.nodeSelector }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "fairlead.container" -}}
{{- $root := first . -}}
name: {{ last . }}
image: {{ print $root.Values.image.repository ":" ($root.Values.image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a dict of variables, and leaves out the empty ones. */}}
{{- define "fairlead.variables" -}}
{{- range $name, $value := . }}
{{- if $value }}
- {name: {{ $name }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ REPLICAS COMPONENT). A Deployment up to its pod's spec, which the caller continues. */}}
{{- define "fairlead.deployment" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "fairlead.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "fairlead.labels" . | nindent 6 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "fairlead.metadata" . | nindent 2 }}
spec:
  replicas: {{ index . 1 }}
  strategy:
    {{- if include "fairlead.beforePodNetwork" . }}
    # A further pod may find no node where its ports are free.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "fairlead.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "fairlead.labels" . | nindent 8 }}
      annotations: {{ toJson (first .).Values.podAnnotations }}
    spec:
      {{- include "fairlead.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "fairlead.labels" . | nindent 14 }}
{{- end }}

{{/* The container of a `fairlead serve`, up to its variables, which the caller continues. */}}
{{- define "fairlead.server" -}}
{{ include "fairlead.container" . }}
ports:
  - {name: admin, containerPort: {{ include "fairlead.adminPort" (last .) }}}
  {{- if ne (last .) "kube" }}
  - {name: grpc, containerPort: {{ include "fairlead.port" (last .) }}}
  {{- end }}
readinessProbe:
  httpGet: {path: /readyz, port: admin}
  periodSeconds: 2
  timeoutSeconds: 2
livenessProbe:
  httpGet: {path: /livez, port: admin}
  timeoutSeconds: 5
  failureThreshold: 6
env:
  - {name: FAIRLEAD_ADMIN_LISTEN, value: "[::]:{{ include "fairlead.adminPort" (last .) }}"}
  - {name: FAIRLEAD_LOG_FORMAT, value: json}
  {{- range (first .).Values.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "fairlead.apiServer" -}}
{{- with .Values.kube.apiServer }}
{{- if .host }}
{{- include "fairlead.variables" (dict "KUBERNETES_SERVICE_HOST" .host "KUBERNETES_SERVICE_PORT" .port) }}
{{- end }}
{{- end }}
{{- end }}

{{/* A ServiceAccount, and its binding to the Role of the same name. */}}
{{- define "fairlead.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "fairlead.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "fairlead.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "fairlead.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "fairlead.name" . }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}
